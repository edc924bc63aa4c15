"""Finds resized or re-encoded copies of an image. A frame in which anything moved is not a copy."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.analysis.duplicates import load_signatures
from yolonsa.datasets.io.images import read_image, read_image_size
from yolonsa.errors import YolonsaError

_MIN_SIMILARITY = 0.8
_CANDIDATE_COUNT = 2
_CHUNK_LENGTH = 2048
_MAX_THUMBNAIL_SIZE = 64
_MIN_PIXELS_PER_CELL = 4  # a thumbnail pixel averages enough image pixels to cancel compression artefacts
_MAX_DIFFERENCE = 20  # grey levels, at any pixel of the thumbnail


def find_copies(images: list[str], originals: list[str]) -> dict[str, str]:
    """Return each of `images` that is a copy of one of `originals`, with that original."""
    if not images or not originals:
        return {}
    original_signatures, copies = load_signatures(originals), {}
    read_original = cache(_read_thumbnail)
    for start in range(0, len(images), _CHUNK_LENGTH):
        chunk = images[start : start + _CHUNK_LENGTH]
        for image, similarities in zip(chunk, load_signatures(chunk) @ original_signatures.T, strict=True):
            indices = np.flatnonzero(similarities > _MIN_SIMILARITY)
            for index in indices[np.argsort(-similarities[indices])][:_CANDIDATE_COUNT]:
                try:
                    min_side = min(*read_image_size(image), *read_image_size(originals[index]))
                    size = min(_MAX_THUMBNAIL_SIZE, max(1, min_side // _MIN_PIXELS_PER_CELL))
                    difference = _read_thumbnail(image, size) - read_original(originals[index], size)
                except YolonsaError:  # reported when the image is loaded
                    continue
                if np.abs(difference).max() <= _MAX_DIFFERENCE:
                    copies[image] = originals[index]
                    break
    return copies


def _read_thumbnail(image: str, size: int) -> NDArray[np.float32]:
    grey = cv2.cvtColor(read_image(image, 8 * size), cv2.COLOR_RGB2GRAY).astype(np.float32)
    return cv2.blur(cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA), (2, 2))
