"""Sampled frames as JPEG files in the cache directory. Deleted files are written again with the same bytes."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from yolonsa import files
from yolonsa.datasets.io.array_cache import load_or_compute_array
from yolonsa.datasets.video.decoding import MIN_COMPLETE_FRACTION, iterate_frames, read_video_index
from yolonsa.datasets.video.frame_names import CLIP_ID_LENGTH, FrameId, format_frame_name, parse_clip_id, parse_frame_id
from yolonsa.datasets.video.sampling import assign_candidate_windows, select_varied_frames

logger = logging.getLogger(__name__)

_CACHE_NAME = "video-frames-1"
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Clip:
    """The sampled frames of one video.

    Attributes:
        video: The video's path.
        frames: The paths of the sampled frames, in time order; empty if the video is unusable.
        frame_count: The number of frames in the video.
        problem: A message that names the video, if it is damaged or unusable.
    """

    video: str
    frames: list[str]
    frame_count: int = 0
    problem: str | None = None


def load_clip(video: str) -> Clip:
    """Return the frames of `video`, and sample them first unless all are in the cache."""
    try:
        video.encode()  # OpenCV crashes on any other name
        with open(video, "rb") as file:
            digest = load_or_compute_array(
                "video-hashes-1", [video], lambda: np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
            )
    except UnicodeEncodeError:
        return Clip(video, [], problem=f"{video} has a path that is not UTF-8. Rename it.")
    except OSError as error:
        if error.filename != video:
            raise
        return Clip(video, [], problem=f"{video} cannot be read ({error.strerror}).")
    clip_id = digest.tobytes().hex()[:CLIP_ID_LENGTH]
    directory = files.get_cache_directory(_CACHE_NAME) / clip_id
    manifest_path = (directory / format_frame_name(video, FrameId(clip_id, 0))).with_suffix(".json")
    with FileLock(f"{directory}.lock"):
        if not (manifest := _load_manifest(manifest_path)):
            manifest = _write_frames(video, clip_id, directory)
            if manifest["sizes"]:
                files.write_text(manifest_path, json.dumps(manifest))
    frames = [str(directory / name) for name in manifest["sizes"]]
    return Clip(video, frames, manifest["frame_count"], manifest["problem"] and f"{video} {manifest['problem']}")


def list_new_frames(clips: Iterable[Clip], images: Iterable[str]) -> list[str]:
    """Return the frames of `clips`, without those of a repeated video and those that have a copy among `images`."""
    frames: dict[FrameId | None, str] = {}
    for frame in (frame for clip in clips for frame in clip.frames):
        frames.setdefault(parse_frame_id(frame), frame)
    for image in images if frames else ():
        frames.pop(parse_frame_id(image), None)
    return list(frames.values())


def describe_clips(clips: list[Clip]) -> str:
    """Return a phrase that counts the distinct usable videos among `clips`, and their frames."""
    usable = {parse_clip_id(clip.frames[0]): clip for clip in clips if clip.frames}.values()
    sampled_count, total_count = sum(len(clip.frames) for clip in usable), sum(clip.frame_count for clip in usable)
    return f"{sampled_count:,} of the {total_count:,} frames of {len(usable):,} videos are sampled"


def _load_manifest(path: Path) -> dict | None:
    with suppress(OSError, ValueError):
        manifest = json.loads(path.read_bytes())
        if all((path.parent / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest
    return None


def _write_frames(video: str, clip_id: str, directory: Path) -> dict:
    """Write the sampled frames to `directory`, and return their manifest."""
    logger.info("Sampling frames of %s", video)
    index = read_video_index(video)
    windows, decoded_count, sizes = assign_candidate_windows(index), 0, {}

    def iterate_candidates() -> Iterator[tuple[int, NDArray[np.uint8]]]:
        nonlocal decoded_count
        for candidate in iterate_frames(video, windows, index.is_seekable) if windows else ():
            decoded_count += 1
            yield candidate

    for frame_index, pixels in select_varied_frames(iterate_candidates(), windows):
        name = format_frame_name(video, FrameId(clip_id, frame_index))
        jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
        with files.write_atomically(directory / name) as temporary_path:
            sizes[name] = temporary_path.write_bytes(jpeg.tobytes())
    problem = None
    if not decoded_count:
        problem = "has no decodable frame. Copy it again, or convert it to H.264."
    elif not sizes:
        problem = "has only blank frames."
    elif index.is_truncated or decoded_count < MIN_COMPLETE_FRACTION * len(windows):
        problem = "is truncated or damaged, so only its decodable part is sampled. Copy it again."
    return {"sizes": sizes, "frame_count": index.frame_count, "problem": problem}
