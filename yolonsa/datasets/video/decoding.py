"""Decodes chosen frames of a video, upright, one at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts"),
    *(".webm", ".wmv"),
)
MIN_COMPLETE_FRACTION = 0.9  # a container's frame count is an estimate
_DEFAULT_FPS, _MAX_FPS = 30.0, 240.0  # variable-rate files may state their time base as the rate
_MIN_SEEK_FRAMES = 100  # a seek decodes from the previous keyframe, so it is slower for shorter distances
_MAX_COUNT_ERROR = 0.02
_MAX_DAMAGED_PACKET_COUNT = 1000  # OpenCV reports a damaged packet and the end of the stream alike


@dataclass(frozen=True)
class VideoIndex:
    """The length of a video.

    Attributes:
        frame_count: The number of packets in the video stream; 0 if the file cannot be opened.
        seconds: The duration of those packets.
        is_truncated: Whether the stream ends well before the duration that its header states.
        is_seekable: Whether the stated frame rate converts a frame index to its time.
    """

    frame_count: int
    seconds: float
    is_truncated: bool
    is_seekable: bool


def is_video(path: str) -> bool:
    """Return whether `path` has one of VIDEO_SUFFIXES, in any letter case."""
    return path.lower().endswith(VIDEO_SUFFIXES)


def read_video_index(video: str) -> VideoIndex:
    """Count the packets of `video` without decoding them, since headers omit or misstate the count."""
    with _open_capture(video, cv2.CAP_PROP_FORMAT, -1) as capture:
        stated_count, fps = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        frame_count, failure_count, end_seconds = 0, 0, 0.0
        while failure_count < _MAX_DAMAGED_PACKET_COUNT:
            if capture.grab():
                frame_count, failure_count = frame_count + failure_count + 1, 0
                end_seconds = max(end_seconds, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            else:
                failure_count += 1
    return VideoIndex(
        frame_count,
        seconds=frame_count / (fps if 0 < fps <= _MAX_FPS else _DEFAULT_FPS),
        is_truncated=max(frame_count, end_seconds * fps + 1) < MIN_COMPLETE_FRACTION * stated_count,
        is_seekable=abs(stated_count - frame_count) <= _MAX_COUNT_ERROR * frame_count,
    )


def iterate_frames(video: str, indices: Iterable[int], is_seekable: bool) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Yield the index and the upright (H, W, 3) BGR pixels of each decodable frame among the ascending `indices`."""
    with _open_capture(video) as capture:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        next_index = 0
        for index in indices:
            if is_seekable and index - next_index >= _MIN_SEEK_FRAMES:
                capture.set(cv2.CAP_PROP_POS_FRAMES, index)
            else:
                for _ in range(index - next_index):
                    capture.grab()
            is_decoded, pixels = capture.read()
            next_index = index + 1
            if is_decoded:
                yield index, pixels


@contextmanager
def _open_capture(video: str, *parameters: int) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture(video, cv2.CAP_FFMPEG, list(parameters))
    try:
        yield capture
    finally:
        capture.release()
