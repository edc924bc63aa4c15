"""Decides which frame pixel coordinates refer to when a label's stated size differs from its image's."""

from math import isclose
from typing import NamedTuple

from yolonsa.datasets.readers.base import BoxRow
from yolonsa.errors import YolonsaError

Size = tuple[float, float]  # height and width
Orientation = tuple[bool, bool, bool]  # an entry of io.images.ORIENTATIONS
_OVERHANG_TOLERANCE = 1.02
_MIN_CONCLUSIVE_BOX_COUNT = 20  # so many boxes do not all fall in the smaller of two frames by chance


class CoordinateFrame(NamedTuple):
    """The size that pixel coordinates refer to, and the orientation that makes them upright, if they are not."""

    size: Size
    orientation: Orientation | None = None

    def normalise(self, rows: list[BoxRow]) -> list[BoxRow]:
        """Convert pixel `rows` to fractions of the upright image."""
        height, width = self.size
        rows = [(name, x1 / width, y1 / height, x2 / width, y2 / height, flag) for name, x1, y1, x2, y2, flag in rows]
        if self.orientation is None:
            return rows
        _, mirror, flip = self.orientation
        upright = []
        for name, top, left, bottom, right, flag in rows:
            left, right = (1 - right, 1 - left) if mirror else (left, right)
            top, bottom = (1 - bottom, 1 - top) if flip else (top, bottom)
            upright.append((name, left, top, right, bottom, flag))
        return upright


def select_frame(
    file: str, stated: Size, actual: Size, orientation: Orientation, rows: list[BoxRow]
) -> tuple[CoordinateFrame, str]:
    """Choose between a stated and an actual size, by which of them the boxes fit.

    Args:
        file: A label file with this conflict, for the error message.
        stated: The size in the labels.
        actual: The upright size of the images.
        orientation: The EXIF orientation of the images.
        rows: The pixel boxes of all images that have this conflict.

    Returns:
        The frame, and the reason to count the images under.

    Raises:
        YolonsaError: The boxes do not settle the conflict.
    """
    corrected = CoordinateFrame(actual), "wrong stated sizes replaced by the image's size"
    stated_overflow, actual_overflow = (_count_overflowing_boxes(rows, size) for size in (stated, actual))
    if actual_overflow < stated_overflow or not rows:
        return corrected
    fits_stated_only = stated_overflow < actual_overflow
    is_resized = _has_equal_aspect_ratio(stated, actual)
    is_transposed = not is_resized and _has_equal_aspect_ratio(stated[::-1], actual)
    if is_transposed and orientation[0]:
        return CoordinateFrame(stated, orientation), "labels rotated to follow their image's EXIF orientation"
    stated_is_larger = stated[0] * stated[1] > actual[0] * actual[1]
    is_conclusive = len(rows) >= _MIN_CONCLUSIVE_BOX_COUNT
    if not fits_stated_only and (is_transposed or (is_conclusive and stated_is_larger)):
        return corrected
    if not is_transposed and (fits_stated_only or is_resized or is_conclusive):
        return CoordinateFrame(stated), "labels scaled from their stated size to the resized image"
    raise YolonsaError(
        f"{file} states a size of {stated[1]:g} x {stated[0]:g}, but its image is {actual[1]:g} x {actual[0]:g}, so it "
        "was rotated, cropped or stretched after annotation, or the size is wrong. Correct the size or the image."
    )


def _count_overflowing_boxes(rows: list[BoxRow], size: Size) -> int:
    height, width = (_OVERHANG_TOLERANCE * side for side in size)
    return sum(right > width or bottom > height for _, _, _, right, bottom, _ in rows)


def _has_equal_aspect_ratio(first: Size, second: Size) -> bool:
    return isclose(first[0] * second[1], first[1] * second[0], rel_tol=0.02)
