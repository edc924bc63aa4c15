"""Task-aligned label assignment (Feng et al., 2021) with static shapes and no host synchronisation."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from yolonsa.boxes import Boxes

SCORE_EXPONENT, OVERLAP_EXPONENT = 0.5, 6.0
DEFAULT_BIN_COUNT = 16
# (image, object, cell) triples evaluated at once. A CPU is fastest within its cache, a GPU with few kernel launches.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**17, 2**24


@dataclass(frozen=True)
class Assignment:
    """The training target of each cell.

    Attributes:
        object_indices: (B, N) index of the cell's object. Arbitrary where `quality` is 0.
        quality: (B, N) target class score, from 0 to 1. It is 0 for background cells.
    """

    object_indices: Tensor
    quality: Tensor


def compute_complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the complete IoU (Zheng et al., 2020).

    `torchvision.ops.complete_box_iou` takes one image at a time, and gives NaN for a padding box.

    Args:
        first: (4, ...) corner coordinates.
        second: (4, ...) corner coordinates, broadcastable with `first`.

    Returns:
        The complete IoU, of the broadcast shape without the first dimension.
    """
    epsilon = 1e-7
    first_size, second_size = first[2:] - first[:2], second[2:] - second[:2]
    intersection_size = first[2:].minimum(second[2:]) - first[:2].maximum(second[:2])
    width, height = intersection_size.clamp(min=0)
    intersection = width * height
    iou = intersection / (first_size[0] * first_size[1] + epsilon + second_size[0] * second_size[1] - intersection)

    enclosing = (first_size + second_size - intersection_size).square()
    offset = ((first[:2] + first[2:]) / 2 - (second[:2] + second[2:]) / 2).square()
    distance = (offset[0] + offset[1]) / (enclosing[0] + enclosing[1] + epsilon)

    first_angle, second_angle = (
        (size[0] / (size[1] + epsilon)).atan() * (2 / math.pi) for size in (first_size, second_size)
    )
    aspect = (first_angle - second_angle).square()
    aspect_weight = aspect.detach() / (1 + epsilon - iou.detach() + aspect.detach())
    return iou - distance - aspect * aspect_weight


def _compute_search_regions(xyxy: Tensor, level_strides: list[float], bin_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each object's (2, B, M, 1) centre and half size, and the (B, M, 1) finest stride that may predict it.

    A thin object is widened until it covers a cell centre of the finest level whose regression range spans it.
    """
    size = xyxy[2:] - xyxy[:2]
    short_side, long_side = size.amin(0), size.amax(0)
    span = 2 * ((bin_count if bin_count > 1 else DEFAULT_BIN_COUNT) - 1)
    stride = torch.full_like(short_side, level_strides[0])
    for fine, coarse in pairwise(level_strides):
        stride = stride.masked_fill((long_side > span * fine) & (3 * short_side > coarse), coarse)
    min_side = (1.001 * stride).clamp(min=level_strides[:2][-1])
    return (xyxy[:2] + xyxy[2:]) / 2, size.maximum(min_side) / 2, stride * (short_side < min_side)


@torch.no_grad()
def assign_cells(
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    strides: Tensor,
    targets: Boxes,
    level_strides: list[float],
    bin_count: int,
    top_count: int,
    one_to_one: bool = False,
) -> Assignment:
    """Assign to each object the cells inside it whose score and box already fit it best.

    Args:
        scores: (B, classes, N) predicted class probabilities.
        predicted: (4, B, N) predicted corners, in pixels.
        points: (2, N) cell centres, in pixels.
        strides: (N,) stride of each cell.
        targets: (B, M) padded boxes. Ignored regions and padding get no cell.
        level_strides: The distinct strides, ascending.
        bin_count: Bins of each side's distribution, or 1 for direct regression.
        top_count: Cells that each object selects.
        one_to_one: Whether each object keeps only its best cell.

    Returns:
        Each cell's object and target score.
    """
    batch_size, object_count = targets.classes.shape
    cell_count = len(strides)
    xyxy, classes = targets.xyxy.permute(2, 0, 1).contiguous(), targets.classes.clamp(min=0)
    centres, half_sizes, min_strides = _compute_search_regions(xyxy[..., None], level_strides, bin_count)
    half_sizes = half_sizes * targets.objects[..., None]
    score_factors = scores ** (SCORE_EXPONENT / OVERLAP_EXPONENT)  # ranks as the alignment does, with no pow per pair
    image_indices = torch.arange(batch_size, device=scores.device)[:, None]

    selection_counts = torch.zeros_like(predicted[0], dtype=torch.long)
    selecting_objects, nearest_objects = torch.zeros_like(selection_counts), torch.zeros_like(selection_counts)
    max_overlaps = torch.zeros_like(predicted[0])
    chunk_size = max(1, (CPU_CHUNK_SIZE if scores.is_cpu else GPU_CHUNK_SIZE) // (batch_size * cell_count))
    for start in range(0, object_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        inside = (points[:, None, None] - centres[:, :, chunk]).abs_() < half_sizes[:, :, chunk]
        overlaps = compute_complete_iou(xyxy[:, :, chunk, None], predicted[:, :, None])
        overlaps = overlaps.clamp_(min=0).mul_(inside[0] & inside[1] & (strides >= min_strides[:, chunk]))
        ranks, cells = (overlaps * score_factors[image_indices, classes[:, chunk]]).topk(min(top_count, cell_count))
        selected = (ranks > 0).long()
        object_indices = torch.arange(start, start + ranks.shape[1], device=scores.device)[:, None]
        selection_counts.scatter_add_(1, cells.flatten(1), selected.flatten(1))
        selecting_objects.scatter_add_(1, cells.flatten(1), (selected * object_indices).flatten(1))
        chunk_overlaps, chunk_objects = overlaps.max(1)
        nearest_objects = torch.where(chunk_overlaps > max_overlaps, chunk_objects + start, nearest_objects)
        max_overlaps = max_overlaps.maximum(chunk_overlaps)

    # A cell that several objects select goes to the object that its box overlaps most.
    assigned = selecting_objects.where(selection_counts == 1, nearest_objects)
    overlaps = compute_complete_iou(xyxy.take_along_dim(assigned[None], 2), predicted).clamp_(min=0)
    overlaps = overlaps.where(selection_counts > 0, 0)
    assigned_scores = scores.take_along_dim(classes.gather(1, assigned)[:, None], 1)[:, 0]
    alignments = assigned_scores**SCORE_EXPONENT * overlaps**OVERLAP_EXPONENT

    def compute_object_max(values: Tensor) -> Tensor:
        maxima = values.new_zeros(batch_size, object_count).scatter_reduce_(1, assigned, values, "amax")
        return maxima.gather(1, assigned)

    max_alignments = compute_object_max(alignments)
    if one_to_one:
        priorities = (alignments == max_alignments) * torch.arange(cell_count, 0, -1, device=scores.device)
        overlaps = overlaps.where(priorities == compute_object_max(priorities), 0)
    return Assignment(assigned, alignments * (overlaps > 0) * compute_object_max(overlaps) / (max_alignments + 1e-9))
