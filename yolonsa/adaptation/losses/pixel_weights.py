"""The per-cell weights A, W and B of NSA's consistency losses (Eq. 6 and 8 to 11)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from yolonsa.boxes import PADDING, Boxes, split_into_chunks
from yolonsa.config import StageConfig
from yolonsa.constants import IGNORE

BACKGROUND = PADDING


def build_class_map(boxes: Boxes, reference: Tensor, batch_shape: tuple[int, int]) -> Tensor:
    """Rasterise boxes into the class map M of Eq. 6.

    Args:
        boxes: (B, M) labels in pixels.
        reference: (B, C, h, w). Only its shape and device are used.
        batch_shape: Image height and width.

    Returns:
        (B, h, w): the class of the smallest object that contains the cell centre, else `IGNORE` inside an ignored
        region, else `BACKGROUND`.
    """
    height, width = reference.shape[2:]
    rows = (torch.arange(height, device=reference.device) + 0.5) * batch_shape[0] / height
    columns = (torch.arange(width, device=reference.device) + 0.5) * batch_shape[1] / width
    left, top, right, bottom = boxes.xyxy[..., None].unbind(2)
    box_priorities = (1 + 1 / (1 + (right - left) * (bottom - top))) * boxes.objects[..., None] + 0.5 * boxes.ignored[
        ..., None
    ]
    in_rows, in_columns = (rows >= top) & (rows <= bottom), (columns >= left) & (columns <= right)
    max_priorities = box_priorities.new_zeros(len(boxes), height * width)
    classes = torch.full_like(max_priorities, BACKGROUND, dtype=boxes.classes.dtype)
    for chunk in split_into_chunks(boxes.classes.shape[1], max_priorities.nbytes, reference.device):
        cell_priorities = (box_priorities[:, chunk] * in_rows[:, chunk])[..., None] * in_columns[:, chunk, None]
        chunk_priorities, box_indices = cell_priorities.flatten(2).max(1)
        classes = boxes.classes[:, chunk].gather(1, box_indices).where(chunk_priorities > max_priorities, classes)
        max_priorities = max_priorities.maximum(chunk_priorities)
    return classes.unflatten(1, (height, width))


@dataclass(frozen=True)
class PixelWeights:
    """The weights of one feature map. Every tensor is (B, h, w).

    Attributes:
        classes: The class map M, with `IGNORE` outside the student's view.
        local_contrast: S, the L1 distance of a cell's features from their local mean, scaled to [0, 1] per image.
        texture: W, the entry of `texture_weights` that S selects.
        sampled: B, which is W at foreground cells that are local maxima of S, and 0 elsewhere.
    """

    classes: Tensor
    local_contrast: Tensor
    texture: Tensor
    sampled: Tensor

    @property
    def foreground(self) -> Tensor:
        """A, which is 1 at object cells and 0 elsewhere."""
        return (self.classes >= 0).float()


def compute_pixel_weights(features: Tensor, classes: Tensor, valid_mask: Tensor, config: StageConfig) -> PixelWeights:
    """Compute the weights of one feature map.

    Args:
        features: (B, C, h, w) features of the teacher.
        classes: (B, h, w), from `build_class_map`.
        valid_mask: (B, h, w) mask of the cells inside the student's view.
        config: Supplies `texture_window`, `texture_bounds`, `texture_weights` and `peak_window`.

    Returns:
        The (B, h, w) weights.
    """
    radius = config.texture_window // 2
    local_mean = avg_pool2d(features, 2 * radius + 1, 1, radius, count_include_pad=False)
    local_contrast = (features - local_mean).abs().sum(1)  # Eq. 8
    minimum, maximum = local_contrast.amin((1, 2), keepdim=True), local_contrast.amax((1, 2), keepdim=True)
    local_contrast = (local_contrast - minimum) / (maximum - minimum).clamp(min=1e-6)  # Eq. 9

    mean = local_contrast.mean((1, 2), keepdim=True)
    texture = torch.full_like(local_contrast, config.texture_weights[0])
    for bound, weight in zip(config.texture_bounds, config.texture_weights[1:], strict=True):
        texture = texture.masked_fill(local_contrast > bound * mean, weight)  # Eq. 10

    classes = classes.where(valid_mask, IGNORE)
    radius = config.peak_window // 2
    peaks = local_contrast == max_pool2d(local_contrast, 2 * radius + 1, 1, radius)
    return PixelWeights(classes, local_contrast, texture, texture * (classes >= 0) * peaks)  # Eq. 11
