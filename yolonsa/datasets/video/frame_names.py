"""File names of sampled frames. A name holds the hash of its video, so a copy of a frame still belongs to its clip."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

CLIP_ID_LENGTH = 12
_MAX_STEM_LENGTH = 40
# Labelling tools keep the stem, and may add a prefix or a suffix.
_FRAME_NAME = re.compile(rf"_clip([0-9a-f]{{{CLIP_ID_LENGTH}}})_(\d{{6,}})[^/\\]*\Z")


class FrameId(NamedTuple):
    """The hash of a video's content, and the zero-based index of one of its frames."""

    clip_id: str
    frame_index: int


def format_frame_name(video: str, frame_id: FrameId) -> str:
    """Return the file name of a frame of the file `video`."""
    stem = os.path.splitext(os.path.basename(video))[0][:_MAX_STEM_LENGTH]
    return f"{stem}_clip{frame_id.clip_id}_{frame_id.frame_index:06}.jpg"


def parse_frame_id(image: str) -> FrameId | None:
    """Return the frame that the path `image` names, or None for any other image."""
    match = _FRAME_NAME.search(image) if "_clip" in image else None
    return FrameId(match[1], int(match[2])) if match else None


def parse_clip_id(image: str) -> str | None:
    """Return the clip of the frame at the path `image`, or None for any other image."""
    return frame_id.clip_id if (frame_id := parse_frame_id(image)) else None


def find_frames_of_same_clips(images: Iterable[str], other_images: Iterable[str]) -> set[str]:
    """Return those of `images` that are frames of a clip which has a frame among `other_images`."""
    clip_ids = set(filter(None, map(parse_clip_id, other_images)))
    return {image for image in images if parse_clip_id(image) in clip_ids} if clip_ids else set()
