"""Source objects pasted on target images, so that a detector sees them against the target's backgrounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import IGNORE
from yolonsa.datasets.io.alpha import MAX_HIDDEN_ALPHA, flatten_alpha, is_transparent, unpremultiply_alpha
from yolonsa.datasets.io.damage import report_damaged_image
from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.loading.batches import Batch, BatchLoader
from yolonsa.datasets.loading.colour_limits import NO_COLOUR_LIMITS, ColourLimits
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

MAX_SOURCE_IMAGES, MAX_OBJECTS_PER_IMAGE = 200, 3
MIN_OBJECT_SIDE = 10  # pixels
MAX_OBJECT_FRACTION = 0.5  # of each side of the image
PASTES_PER_IMAGE = 4
BORDER_SAMPLE_COUNT = 64
MATTE_SIDE = 64  # pixels; a larger object's matte is computed at this size
LOG_SCALE_RANGE, GAIN_RANGE, AMBIENT_RANGE = (-0.4, 0.3), (0.4, 1.3), (0.0, 0.4)


@dataclass(frozen=True)
class Cutout:
    """One labelled object: its (h, w, 4) RGBA pixels within its box, and its class."""

    pixels: NDArray[np.uint8]
    class_index: int


def compute_matte(crop: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return an (h, w) opacity that rises with a pixel's distance from the colours of the (h, w, 3) crop's border."""
    height, width = crop.shape[:2]
    pixels = cv2.resize(crop, (min(width, MATTE_SIDE), min(height, MATTE_SIDE))).astype(np.float32)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    border = border[:: max(1, len(border) // BORDER_SAMPLE_COUNT)]
    rank = len(border) // 8  # the object touches its box, so the nearest border colours may be its own
    distances = np.partition(np.linalg.norm(pixels[:, :, None] - border, axis=-1), rank, -1)[..., rank]
    opacity = ((distances - 8) / max(20, 0.6 * float(np.quantile(distances, 0.97)))).clip(0, 1)
    return cv2.resize((255 * opacity).astype(np.uint8), (width, height))


def _attach_matte(crop: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return (h, w, 4) RGBA. The alpha of a transparent render is exact, unless it also covers the object's scenery."""
    if is_transparent(crop) and crop[..., 3].min() <= MAX_HIDDEN_ALPHA:
        return unpremultiply_alpha(crop)
    return np.dstack([colours := flatten_alpha(crop), compute_matte(colours)])


def extract_cutouts(records: Sequence[Record], imgsz: int) -> list[Cutout]:
    """Cut labelled objects out of a sample of `records`, resized to `imgsz`.

    An object whose box holds the centre of a smaller one is skipped, since that one would be pasted without its label.
    """
    cutouts = []
    for record in sample_evenly(records, MAX_SOURCE_IMAGES):
        try:
            image = read_image(record.image, imgsz, keep_alpha=True)
        except YolonsaError as error:
            report_damaged_image(record.image, error)
            continue
        image_size = np.array(image.shape[1::-1])
        corners = (record.boxes * np.tile(image_size, 2)).round().astype(int)
        sizes, centres = corners[:, 2:] - corners[:, :2], (corners[:, :2] + corners[:, 2:]) / 2
        is_usable = (sizes >= MIN_OBJECT_SIDE).all(1) & (sizes <= MAX_OBJECT_FRACTION * image_size).all(1)
        holds = ((centres >= corners[:, None, :2]) & (centres <= corners[:, None, 2:])).all(2)
        is_usable &= ~(holds & (sizes.prod(1) < sizes.prod(1)[:, None])).any(1) & (record.classes >= 0)
        for index in sample_evenly(np.flatnonzero(is_usable).tolist(), MAX_OBJECTS_PER_IMAGE):
            left, top, right, bottom = corners[index]
            crop = image[top:bottom, left:right]
            cutouts.append(Cutout(_attach_matte(crop), int(record.classes[index])))
    return cutouts


def paste_cutouts(
    image: NDArray[np.uint8],
    occupied: NDArray[np.float32],
    cutouts: Sequence[Cutout],
    rng: np.random.Generator,
    colour_limits: ColourLimits = NO_COLOUR_LIMITS,
    max_scale_change: float | None = None,
) -> Boxes:
    """Blend random cutouts into `image`, with its colour cast, where they overlap no other box.

    Args:
        image: (H, W, 3), modified in place.
        occupied: (N, 4) boxes in pixels that must stay visible.
        cutouts: The objects to choose from.
        rng: The source of every random choice.
        colour_limits: The limits on the change of an object's colours.
        max_scale_change: The limit on the relative change of an object's size, below 1, or None for no limit.

    Returns:
        (1, PASTES_PER_IMAGE) padded labels of the pasted objects.
    """
    xyxy, classes = np.zeros((PASTES_PER_IMAGE, 4), np.float32), np.full(PASTES_PER_IMAGE, PADDING)
    mean_colour = image[::8, ::8].mean((0, 1)) + 1
    log_scale_range = np.array(LOG_SCALE_RANGE)
    if max_scale_change is not None:
        log_scale_range = log_scale_range.clip(np.log1p(-max_scale_change), np.log1p(max_scale_change))
    for index in range(PASTES_PER_IMAGE):
        cutout = cutouts[int(rng.integers(len(cutouts)))]
        height, width = (np.multiply(cutout.pixels.shape[:2], np.exp(rng.uniform(*log_scale_range)))).astype(int)
        if height >= image.shape[0] or width >= image.shape[1]:
            continue
        left, top = rng.integers(image.shape[1] - width), rng.integers(image.shape[0] - height)
        box, others = np.array([left, top, left + width, top + height]), np.concatenate([occupied, xyxy])
        if ((others[:, :2] < box[2:]) & (others[:, 2:] > box[:2])).all(1).any():
            continue
        pixels, background = cv2.resize(cutout.pixels, (width, height)), image[top : box[3], left : box[2]]
        colours = pixels[..., :3] * (mean_colour / mean_colour.mean() * rng.uniform(*GAIN_RANGE))
        colours += rng.uniform(*AMBIENT_RANGE) * background.mean((0, 1))
        colours = colour_limits.limit_change(pixels[..., :3], colours)
        background[:] = (background + pixels[..., 3:] / 255 * (colours - background)).clip(0, 255)
        xyxy[index], classes[index] = box, cutout.class_index
    return Boxes(torch.from_numpy(xyxy)[None], torch.from_numpy(classes)[None], torch.ones(1, PASTES_PER_IMAGE))


@dataclass(frozen=True, kw_only=True)
class PastingLoader(BatchLoader):
    """Replaces each source image, with `paste_probability`, by one of `backgrounds` with `cutouts` pasted on it.

    A background keeps its true labels. Its predicted boxes become ignored regions.
    """

    cutouts: Sequence[Cutout]
    backgrounds: Sequence[Record]
    paste_probability: float
    colour_limits: ColourLimits = NO_COLOUR_LIMITS
    max_scale_change: float | None = None

    @override
    def list_sampled_records(self) -> list[Record]:
        return [*super().list_sampled_records(), *self.backgrounds]

    @override
    def get_batch(self, step: int) -> Batch:
        batch = super().get_batch(step)
        rng = np.random.default_rng([self.seed, step, self.rank, 1])
        stream_names = [name for name, count in self.stream_batch_sizes.items() for _ in range(count)]
        rows = []
        for index, name in enumerate(stream_names):
            rows.append(batch.boxes[index : index + 1])
            if name != "source" or rng.random() >= self.paste_probability:
                continue
            record = self.backgrounds[int(rng.integers(len(self.backgrounds)))]
            if not record.labelled:
                record = replace(record, classes=np.full_like(record.classes, IGNORE), scores=None)
            background = self.load_records([record])
            width, height = background.sizes[0].int().tolist()
            image, labels = background.images[0].numpy()[:height, :width], background.boxes
            pasted = paste_cutouts(
                image, labels.xyxy[0].numpy(), self.cutouts, rng, self.colour_limits, self.max_scale_change
            )
            batch.images[index], batch.sizes[index] = background.images[0], background.sizes[0]
            rows[index] = labels.append_boxes(pasted)
        return replace(batch, boxes=Boxes.concatenate(rows))
