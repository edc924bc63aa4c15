"""Detects renders with a transparent background, from a sample of a dataset."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.alpha import MAX_HIDDEN_ALPHA, is_transparent
from yolonsa.datasets.io.images import has_alpha_channel, read_image
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

SAMPLE_COUNT = 16


def measure_transparent_fraction(records: list[Record]) -> float:
    """Return the fraction of an even sample of `records` that has a transparent background.

    Raises:
        YolonsaError: Alpha hides most of the labelled objects in those images.
    """
    sample, transparent_count, object_count, hidden_images = sample_evenly(records, SAMPLE_COUNT), 0, 0, []
    for record in sample:
        with suppress(YolonsaError):  # reported by ImageValidator
            if has_alpha_channel(record.image) and is_transparent(pixels := read_image(record.image, keep_alpha=True)):
                boxes = record.boxes[record.classes >= 0]
                transparent_count, object_count = transparent_count + 1, object_count + len(boxes)
                hidden_images += [record.image] * _count_hidden_objects(pixels[..., 3] > MAX_HIDDEN_ALPHA, boxes)
    if 2 * len(hidden_images) > object_count:
        raise YolonsaError(
            f"The alpha channel of {hidden_images[0]} hides the labelled objects, so it may be inverted. Save the "
            "renders without alpha, or with opaque objects."
        )
    return transparent_count / max(1, len(sample))


def describe_transparency(domain_title: str, fraction: float) -> str:
    """Return the line for a source whose `measure_transparent_fraction` is `fraction`."""
    return (
        f"{domain_title.capitalize()}: {fraction:.0%} of a sample of images have a transparent background, which "
        "training replaces."
    )


def _count_hidden_objects(is_visible: NDArray[np.bool_], boxes: NDArray[np.float32]) -> int:
    """Count the normalised (N, 4) `boxes` with no visible pixel. In a mostly visible image, their middle counts."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * (0.25 if is_visible.mean() > 0.5 else 0)
    corners = ((boxes + np.hstack([margins, -margins])) * np.tile(is_visible.shape[::-1], 2)).astype(int)
    return sum(not is_visible[top : bottom + 1, left : right + 1].any() for left, top, right, bottom in corners)
