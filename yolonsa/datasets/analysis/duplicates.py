"""Near-duplicate images: frames of one video, bursts, and resized or re-encoded copies."""

import os
from bisect import bisect_left
from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.array_cache import load_or_compute_array
from yolonsa.datasets.io.images import map_images, read_image
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

_THUMBNAIL_SIZE = 16
DUPLICATE_THRESHOLD = 0.7  # signature correlation; frames of a static camera with moving objects exceed it


def compute_signatures(images: list[str]) -> NDArray[np.float32]:
    """Describe images by the gradients of a grey thumbnail, which are robust to exposure and compression.

    Returns:
        (N, 480) unit vectors; zero for an unreadable image.
    """
    return map_images(_compute_signature, images).reshape(-1, 2 * _THUMBNAIL_SIZE * (_THUMBNAIL_SIZE - 1))


def load_signatures(images: list[str]) -> NDArray[np.float32]:
    """Return `compute_signatures(images)`, cached on disk."""
    return load_or_compute_array("signatures-1", images, lambda: compute_signatures(images))


def _compute_signature(image: str) -> NDArray[np.float32]:
    try:
        grey = cv2.cvtColor(read_image(image, 4 * _THUMBNAIL_SIZE), cv2.COLOR_RGB2GRAY)
    except YolonsaError:  # reported by ImageValidator; a zero vector matches nothing
        grey = np.zeros((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    thumbnail = cv2.resize(grey.astype(np.float32), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    gradients = np.concatenate([np.diff(thumbnail, axis=0), np.diff(thumbnail, axis=1)], axis=None)
    gradients = np.tanh(gradients / (np.abs(gradients).mean() + 1e-3))  # keeps one strong edge from dominating
    return gradients / (np.linalg.norm(gradients) + 1e-6)


def group_duplicates(vectors: NDArray[np.float32], linked_rows: Iterable[list[int]] = ()) -> list[list[int]]:
    """Return the connected components, as row indices, of the near-duplicate graph of (N, D) `vectors`.

    The rows of each list in `linked_rows` are connected, whatever their similarity.
    """
    unassigned, groups = np.ones(len(vectors), bool), []
    is_similar = vectors @ vectors.T > DUPLICATE_THRESHOLD
    for rows in linked_rows:
        is_similar[rows[0], rows] = is_similar[rows, rows[0]] = True
    for first in range(len(vectors)):
        if unassigned[first]:
            unassigned[first], members = False, [first]
            for member in members:
                neighbours = np.flatnonzero(is_similar[member] & unassigned)
                unassigned[neighbours] = False
                members += neighbours.tolist()
            groups.append(sorted(members))
    return groups


def find_near_duplicates(
    first_records: list[Record], second_records: list[Record], max_count: int
) -> list[tuple[str, str]]:
    """Find near-duplicates across two sets of images.

    Args:
        first_records: The first set.
        second_records: The second set.
        max_count: Maximum number of images to decode.

    Returns:
        (first image, second image) pairs, in descending similarity.
    """
    smaller, larger = sorted(
        ([record.image for record in records] for records in (first_records, second_records)), key=len
    )
    smaller = sample_evenly(smaller, max(max_count // 2, max_count - len(larger)))
    larger = _select_candidates(larger, smaller, max_count - len(smaller))
    if not smaller or not larger:
        return []
    similarity = compute_signatures(smaller) @ compute_signatures(larger).T
    max_similarity, nearest = similarity.max(1), similarity.argmax(1)
    pairs = [
        (smaller[row], larger[nearest[row]])
        for row in np.argsort(-max_similarity, kind="stable")
        if max_similarity[row] > DUPLICATE_THRESHOLD
    ]
    return pairs if len(first_records) <= len(second_records) else [(second, first) for first, second in pairs]


def _select_candidates(images: list[str], others: list[str], count: int) -> list[str]:
    """Return `count` images: those whose names sort next to `others`, as video frames do, then an even sample."""
    if len(images) <= count:
        return images
    ordered = sorted(images, key=os.path.basename)
    indices = [bisect_left(ordered, os.path.basename(other), key=os.path.basename) for other in others]
    neighbours = [ordered[min(max(index + step, 0), len(ordered) - 1)] for step in (0, -1) for index in indices]
    return list(dict.fromkeys([*neighbours, *sample_evenly(images, count)]))[:count]
