"""Deterministic orderings and samples."""

import os
from collections.abc import Sequence
from hashlib import blake2b

from yolonsa.datasets.io.tiles import split_tile_path
from yolonsa.datasets.video.frame_names import parse_frame_id


def shuffle_by_hash(images: list[str], seed: int) -> list[str]:
    """Sort by a hash of `seed` and each relative path, so the order survives moving or extending the dataset.

    A video frame is hashed by its clip and index instead, since it lies in the cache directory.
    """

    def compute_sort_key(image: str) -> bytes:
        frame_id = parse_frame_id(image)
        name = "{}/{}/{}".format(*frame_id, split_tile_path(image)[1] or "") if frame_id else image[prefix_length:]
        return blake2b(os.fsencode(f"{seed}/{name}"), digest_size=8).digest()

    directories = {os.path.dirname(image) for image in images if not parse_frame_id(image)}
    prefix_length = len(os.path.commonpath(directories or [""]))
    return sorted(images, key=compute_sort_key)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
