"""Brightness and colour histograms, measured on thumbnails."""

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.alpha import MAX_HIDDEN_ALPHA, is_transparent, unpremultiply_alpha
from yolonsa.datasets.io.images import map_images, read_image
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.errors import YolonsaError

BIN_COUNT = 32


def compute_image_histograms(images: list[str]) -> NDArray[np.float32]:
    """Return (N, 4, BIN_COUNT) normalised histograms of the visible pixels' brightness, red, green and blue."""
    return map_images(_compute_histogram, images).reshape(-1, 4, BIN_COUNT)


def _compute_histogram(image: str) -> NDArray[np.float64]:
    try:
        pixels = read_image(image, 64, keep_alpha=True)
    except YolonsaError:  # reported by ImageValidator
        return np.zeros((4, BIN_COUNT))
    if is_transparent(pixels):
        pixels = unpremultiply_alpha(pixels)[pixels[..., 3] > MAX_HIDDEN_ALPHA][None, :, :3]
        if not pixels.size:
            return np.zeros((4, BIN_COUNT))
    channels = [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), *cv2.split(pixels)]
    return np.stack(
        [np.bincount(levels.ravel() // (256 // BIN_COUNT), minlength=BIN_COUNT) / levels.size for levels in channels]
    )


def compute_mean_histograms(records: list[Record], max_count: int) -> NDArray[np.float64]:
    """Return the (4, BIN_COUNT) mean histograms of a fixed sample of at most `max_count` images."""
    total = compute_image_histograms(shuffle_by_hash([record.image for record in records], 0)[:max_count]).sum(
        0, dtype=np.float64
    )
    return total / total.sum(1, keepdims=True).clip(1e-9)
