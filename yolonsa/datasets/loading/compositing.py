"""Composites renders with a transparent background on target photos and on generated backgrounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from yolonsa.constants import IGNORE, PAD_VALUE
from yolonsa.datasets.io.alpha import Pixels, flatten_alpha
from yolonsa.datasets.loading.colour_limits import NO_COLOUR_LIMITS, ColourLimits
from yolonsa.datasets.records import Record

PHOTO_PROBABILITY = 0.75
MAX_PHOTO_COUNT = 512
SHUFFLE_GRID_SIZE = 8  # cells per side
MIN_GAIN, MAX_GAIN = 0.3, 1.3
MAX_SHAPE_COUNT = 24
NOISE_GRID_SIZES = (3, 12, 48)


@dataclass(frozen=True)
class Compositor:
    """Gives each transparent render a random background.

    No real object in a photo may train as background. Its labelled or predicted boxes therefore become ignore regions,
    and a photo whose objects are unknown is cut into shuffled cells, which keep its colours and textures.

    Attributes:
        photos: Training records of the target. Without any, every background is generated.
        colour_limits: The limits on the relighting of a render.
    """

    photos: Sequence[Record] = ()
    colour_limits: ColourLimits = NO_COLOUR_LIMITS

    def composite(
        self,
        record: Record,
        render: Pixels,
        read_photo: Callable[[str], Pixels | None],
        relight_probability: float,
        rng: np.random.Generator,
    ) -> tuple[Record, Pixels]:
        """Blend one render over a background.

        Args:
            record: The render's labels.
            render: Its (H, W, 4) premultiplied RGBA pixels.
            read_photo: Returns the pixels of a path, or None if the file is damaged.
            relight_probability: The probability that the render takes the brightness and colour cast of a photo.
            rng: The source of every random choice.

        Returns:
            `record` with the background's ignore regions, and (H, W, 3) RGB pixels.
        """
        size = render.shape[1::-1]
        photo = (
            self.photos[int(rng.integers(len(self.photos)))]
            if self.photos and rng.random() < PHOTO_PROBABILITY
            else None
        )
        if photo is None or (pixels := read_photo(photo.image)) is None:
            return record, flatten_alpha(render, generate_background(size, rng))
        pixels = flatten_alpha(pixels)
        if rng.random() < relight_probability:
            render = self._relight(render, pixels)
        if photo.annotated is not None or not (photo.labelled or photo.scores is not None):
            return record, flatten_alpha(render, cv2.resize(shuffle_cells(pixels, rng), size))
        boxes = np.vstack([record.boxes, photo.boxes])
        classes = np.append(record.classes, np.full(len(photo.boxes), IGNORE, np.int16))
        record = replace(record, boxes=boxes, classes=classes, scores=None, region_classes=None)
        return record, flatten_alpha(render, cv2.resize(pixels, size))

    def _relight(self, render: Pixels, photo: Pixels) -> Pixels:
        mean_colour = photo[::8, ::8].mean((0, 1)) + 1
        gains = mean_colour / mean_colour.mean() * np.clip(mean_colour.mean() / PAD_VALUE, MIN_GAIN, MAX_GAIN)
        colours, alpha = render[..., :3], render[..., 3:]
        relit = self.colour_limits.limit_change(colours, colours.astype(np.float32) * gains)
        return np.dstack([relit.clip(0, alpha).round().astype(np.uint8), alpha])


def shuffle_cells(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Return (H, W, 3) `pixels` with the cells of a grid in random order. The size is rounded up to fit the grid."""
    height, width = (-(-length // SHUFFLE_GRID_SIZE) for length in pixels.shape[:2])
    grid = cv2.resize(pixels, (width * SHUFFLE_GRID_SIZE, height * SHUFFLE_GRID_SIZE))
    cells = grid.reshape(SHUFFLE_GRID_SIZE, height, SHUFFLE_GRID_SIZE, width, 3).swapaxes(1, 2)
    return rng.permutation(cells.reshape(-1, height, width, 3)).reshape(cells.shape).swapaxes(1, 2).reshape(grid.shape)


def generate_background(size: tuple[int, ...], rng: np.random.Generator) -> Pixels:
    """Return (H, W, 3) clutter of `size`, as (width, height): random polygons and lines under multi-scale noise."""
    base_colour, contrast = rng.uniform(30, 220) + rng.normal(0, 25, 3), rng.uniform(10, 60)
    image = np.full((*size[::-1], 3), base_colour.clip(0, 255), np.uint8)
    for _ in range(rng.integers(MAX_SHAPE_COUNT + 1)):
        colour = (base_colour + contrast * (rng.normal() + rng.normal(0, 0.5, 3))).tolist()
        points = ((rng.random(2) + rng.normal(0, rng.uniform(0.03, 0.3), (4, 2))) * size).astype(np.int32)
        if rng.random() < 0.5:
            cv2.fillConvexPoly(image, cv2.convexHull(points), colour, cv2.LINE_AA)
        else:
            cv2.polylines(image, [points], False, colour, int(rng.integers(1, 4)), cv2.LINE_AA)
    noise = np.zeros((1, 1, 3), np.float32)
    for side in NOISE_GRID_SIZES:
        octave = rng.normal(0, 1, (side, side, 1)) + rng.normal(0, 0.3, (side, side, 3))
        noise = cv2.resize(noise, (side, side)) + (rng.uniform(0, 0.5) * contrast * octave).astype(np.float32)
    return cv2.add(image, cv2.resize(noise, size), dtype=cv2.CV_8U)
