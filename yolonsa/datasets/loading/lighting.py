"""Transfers the target's brightness, colour cast and contrast to source images, per region.

Haze, dusk, tint and vignetting are each close to a gain and an offset that vary smoothly over the frame. Both are
estimated from means over many images, where scene content averages out, so no labels or image pairs are needed.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.alpha import is_transparent
from yolonsa.datasets.io.images import map_images, read_image, resize_image
from yolonsa.datasets.loading.colour_limits import NO_COLOUR_LIMITS, ColourLimits
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.errors import YolonsaError

GRID_SIZE, CELL_SIZE = 8, 16  # regions per side, and pixels per region side in the thumbnail
SAMPLE_COUNT = 128
MAX_GROUP_COUNT = 4  # brightness groups of the target, so that day and night are not averaged
MIN_GAIN, MAX_GAIN = 0.1, 1.5  # objects must stay visible, and flat renders must not saturate


@dataclass(frozen=True)
class LightingTransfer:
    """Per-region affine colour transforms, one for each of G brightness groups of the target.

    Attributes:
        gains: (G, GRID_SIZE, GRID_SIZE, 1).
        offsets: (G, GRID_SIZE, GRID_SIZE, 3).
        limits: The limits on the change of each pixel.
    """

    gains: NDArray[np.float32]
    offsets: NDArray[np.float32]
    limits: ColourLimits = NO_COLOUR_LIMITS

    @classmethod
    def fit(cls, source: list[str], target: list[str]) -> Self:
        """Estimate the transforms from samples of the `source` and `target` image paths.

        A render with a transparent background shows no scene whose content averages out, so it is not measured.
        """
        source_statistics, target_statistics = _measure_sample(source, opaque_only=True), _measure_sample(target)
        if not len(source_statistics):
            shape = (1, GRID_SIZE, GRID_SIZE)
            return cls(np.ones((*shape, 1), np.float32), np.zeros((*shape, 3), np.float32))
        source_mean = source_statistics.mean(0)
        by_brightness = target_statistics[target_statistics[..., :3].mean((1, 2, 3)).argsort()]
        group_means = np.stack(
            [group.mean(0) for group in np.array_split(by_brightness, min(MAX_GROUP_COUNT, len(target_statistics)))]
        )
        gains = ((group_means[..., 3:] + 0.1) / (source_mean[..., 3:] + 0.1)).clip(MIN_GAIN, MAX_GAIN)
        return cls(gains, group_means[..., :3] - gains * source_mean[..., :3])

    def apply(self, image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
        """Return the (H, W, 3) `image` under the transform of a random group."""
        group_index, size = rng.integers(len(self.gains)), image.shape[1::-1]
        relit = image * cv2.resize(self.gains[group_index], size)[..., None] + cv2.resize(
            self.offsets[group_index], size
        )
        return self.limits.limit_change(image, relit).clip(0, 255).round().astype(np.uint8)


def _measure_sample(images: list[str], opaque_only: bool = False) -> NDArray[np.float32]:
    """Return (N, GRID_SIZE, GRID_SIZE, 4) statistics of the readable images in a fixed sample."""
    statistics = map_images(partial(_compute_region_statistics, opaque_only), shuffle_by_hash(images, 0)[:SAMPLE_COUNT])
    if np.isnan(statistics).all():
        raise YolonsaError(f"The images became unreadable, such as {images[0]}. Restore them, and resume the run.")
    return statistics[np.isfinite(statistics).all((1, 2, 3))]


def _compute_region_statistics(opaque_only: bool, image: str) -> NDArray[np.float32]:
    """Return (GRID_SIZE, GRID_SIZE, 4): each region's mean red, green and blue, and its standard deviation.

    The values are NaN for an unreadable image, and infinite for a transparent one with `opaque_only`.
    """
    side = GRID_SIZE * CELL_SIZE
    try:
        pixels = read_image(image, 2 * side, keep_alpha=opaque_only)
    except YolonsaError:  # reported when the image is loaded
        return np.full((GRID_SIZE, GRID_SIZE, 4), np.nan, np.float32)
    if is_transparent(pixels):
        return np.full((GRID_SIZE, GRID_SIZE, 4), np.inf, np.float32)
    cells = resize_image(pixels, side, side).astype(np.float32).reshape(GRID_SIZE, CELL_SIZE, GRID_SIZE, CELL_SIZE, 3)
    return np.dstack([cells.mean((1, 3)), cells.std((1, 3)).mean(-1)])
