"""Converts 16-bit and floating-point pixels to 8 bits."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

# The stored values that become 0 and 255, for "grey" and for "colour" images, which come from different sensors.
IntensityRanges = dict[str, list[float]]
_WHITE_LEVELS = (1, 255, 1023, 4095, 65535)  # cameras store 10- and 12-bit data in 16-bit files
_OUTLIER_PERCENT = 0.1
_MIN_USED_FRACTION = 0.25  # data that spans less of its bit depth, as thermal frames do, is stretched


class DeepImagePath(str):
    """An image path that carries its dataset's intensity ranges to `read_image`."""

    ranges: IntensityRanges

    @classmethod
    def create(cls, path: str, ranges: IntensityRanges) -> Self:
        """Return `path` with `ranges` attached."""
        instance = cls(path)
        instance.ranges = ranges
        return instance


def get_intensity_ranges(path: str) -> IntensityRanges:
    """Return the ranges attached to `path`, if any."""
    return path.ranges if isinstance(path, DeepImagePath) else {}


def get_channel_kind(pixels: NDArray) -> str:
    """Return the key of IntensityRanges for (H, W, 3) `pixels`."""
    return "grey" if (pixels[::8, ::8, :1] == pixels[::8, ::8]).all() else "colour"


def measure_levels(pixels: NDArray) -> list[float]:
    """Return the darkest and brightest values of `pixels`, without outliers such as dead or hot pixels."""
    values = np.nan_to_num(pixels[::2, ::2], posinf=0, neginf=0)
    return np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], method="nearest").astype(float).tolist()


def estimate_range(levels: Sequence[list[float]]) -> list[float]:
    """Return the values that become 0 and 255, given the `measure_levels` of some images."""
    low, high = min(low for low, _ in levels), max(high for _, high in levels)
    white_level = next((level for level in _WHITE_LEVELS if high <= 1.01 * level), high)
    return [low, high] if 0 < high - low < _MIN_USED_FRACTION * white_level or low < 0 else [0.0, float(white_level)]


def convert_to_uint8(pixels: NDArray, ranges: IntensityRanges) -> NDArray[np.uint8]:
    """Scale (H, W, 3) `pixels` by `ranges`, or by their own range if `ranges` has none of their kind."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = ranges.get(get_channel_kind(pixels)) or estimate_range([measure_levels(pixels)])
    scaled = (np.nan_to_num(pixels.astype(np.float32), copy=False) - low) * (255 / max(high - low, 1e-12))
    return scaled.clip(0, 255).round().astype(np.uint8)
