"""Selects varied frames of one video in a single pass. The result depends on that video alone."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from math import ceil, sqrt

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.images import resize_image
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.datasets.video.decoding import VideoIndex

MAX_FRAME_COUNT = 500
MAX_FRAMES_PER_SECOND = 2
FRAMES_PER_ROOT_SECOND = 8  # longer videos repeat more, so the count grows with the square root of the duration
CANDIDATES_PER_WINDOW = 2
_THUMBNAIL_SIZE = 80
_MIN_TOLERANCE, _MAX_TOLERANCE = 4, 16  # grey levels; an eighth of the frame's range, for dark and thermal footage
_MIN_CHANGED_CELL_COUNT = 2
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)  # absorbs camera shake of one thumbnail cell

Pixels = NDArray[np.uint8]


def assign_candidate_windows(index: VideoIndex) -> dict[int, int]:
    """Divide a video into equal windows, and return the window of each candidate by ascending frame index."""
    limits = (MAX_FRAMES_PER_SECOND * index.seconds, FRAMES_PER_ROOT_SECOND * sqrt(index.seconds))
    window_count = min(MAX_FRAME_COUNT, ceil(min(limits)))
    candidates = sample_evenly(range(index.frame_count), CANDIDATES_PER_WINDOW * window_count)
    return {frame: position * window_count // len(candidates) for position, frame in enumerate(candidates)}


def select_varied_frames(
    candidates: Iterable[tuple[int, Pixels]], windows: dict[int, int]
) -> Iterator[tuple[int, Pixels]]:
    """Yield the candidate of each window that differs most from the frames yielded before.

    Blank frames and near-duplicates are dropped. Frames are compared cell by cell, so a small object that moves in
    front of a static camera makes a new frame.

    Args:
        candidates: (frame index, (H, W, 3) pixels), by ascending index.
        windows: The result of `assign_candidate_windows`.
    """
    selected_bounds: list[tuple[Pixels, Pixels]] = []
    for _, window in groupby(candidates, lambda candidate: windows[candidate[0]]):
        scored = ((*_measure_novelty(pixels, selected_bounds), index, pixels) for index, pixels in window)
        changed_count, bounds, index, pixels = max(scored, key=lambda candidate: candidate[0])
        if changed_count >= _MIN_CHANGED_CELL_COUNT:
            selected_bounds.append(bounds)
            yield index, pixels


def _measure_novelty(pixels: Pixels, selected_bounds: list[tuple[Pixels, Pixels]]) -> tuple[int, tuple[Pixels, Pixels]]:
    """Return the least count of thumbnail cells outside any of `selected_bounds`, and this frame's own bounds."""
    thumbnail = resize_image(pixels, _THUMBNAIL_SIZE * 4, _THUMBNAIL_SIZE * 4)
    thumbnail = cv2.resize(thumbnail, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    level_range = int(np.ptp(thumbnail, axis=(0, 1)).max())
    darkest, brightest = cv2.erode(thumbnail, _NEIGHBOURHOOD), cv2.dilate(thumbnail, _NEIGHBOURHOOD)
    # A shift of under one cell changes the mean of a thin line, in proportion to the local contrast.
    tolerance = (brightest - darkest) // 2 + min(max(level_range // 8, _MIN_TOLERANCE), _MAX_TOLERANCE)
    bounds = cv2.subtract(darkest, tolerance), cv2.add(brightest, tolerance)
    if level_range <= _MIN_TOLERANCE:
        return 0, bounds
    unchanged_counts = (cv2.countNonZero(cv2.inRange(thumbnail, *other)) for other in selected_bounds)
    return _THUMBNAIL_SIZE**2 - max(unchanged_counts, default=0), bounds
