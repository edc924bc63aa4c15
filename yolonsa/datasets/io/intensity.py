"""Measures one intensity scale for all 16-bit and floating-point images of a dataset."""

from collections import defaultdict
from contextlib import suppress

from yolonsa.datasets.io.bit_depth import (
    DeepImagePath,
    IntensityRanges,
    estimate_range,
    get_channel_kind,
    measure_levels,
)
from yolonsa.datasets.io.images import decode_stored_pixels, is_deep_image
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

_SAMPLE_COUNT = 64
_DEEP_SUFFIXES = (".png", ".tif", ".tiff")


def measure_intensity_ranges(images: list[str]) -> IntensityRanges:
    """Return the ranges of an even sample of `images`; empty if all of the sample have 8 bits."""
    levels = defaultdict(list)
    for image in sample_evenly([image for image in images if image.lower().endswith(_DEEP_SUFFIXES)], _SAMPLE_COUNT):
        with suppress(YolonsaError):  # reported by ImageValidator
            if is_deep_image(image):
                pixels = decode_stored_pixels(image)
                levels[get_channel_kind(pixels)].append(measure_levels(pixels))
    return {kind: estimate_range(kind_levels) for kind, kind_levels in levels.items()}


def attach_intensity_ranges(images: list[str], ranges: IntensityRanges) -> list[str]:
    """Return paths that `read_image` scales by `ranges`, or by ranges measured on `images` if `ranges` is empty."""
    ranges = ranges or measure_intensity_ranges(images)
    return [DeepImagePath.create(image, ranges) for image in images] if ranges else images
