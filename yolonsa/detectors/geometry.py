"""Box and grid arithmetic that several detectors share."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_convert

from yolonsa.boxes import PADDING, Boxes


def cell_centres(level: Tensor, stride: int) -> Tensor:
    """Compute the centre of every cell of a map.

    Args:
        level: A (B, C, h, w) map. Only its shape and device are used.
        stride: Pixels per cell.

    Returns:
        (h * w, 2) x and y in pixels, in row-major order.
    """
    rows, columns = (torch.arange(side, dtype=torch.float32, device=level.device) for side in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x, y], -1).flatten(0, 1) + 0.5) * stride


def as_rows(levels: Sequence[Tensor], width: int) -> Tensor:
    """Flatten prediction maps to one row per anchor.

    Args:
        levels: (B, A * width, h, w) maps, with A anchors per cell.
        width: Values per anchor.

    Returns:
        (B, N, width) float32 rows, ordered by level, cell and anchor.
    """
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels], 1).float()


def reshape_to_maps(rows: Tensor, levels: Sequence[Tensor], anchors_per_cell: int = 1) -> list[Tensor]:
    """Invert `as_rows`.

    Args:
        rows: (B, N, width) or (B, N). Rows beyond the last of `levels` are dropped.
        levels: (B, C, h, w) maps that give the grid sizes.
        anchors_per_cell: Rows per cell.

    Returns:
        One (B, anchors_per_cell * width, h, w) map per level.
    """
    counts = [level.shape[2] * level.shape[3] * anchors_per_cell for level in levels]
    pairs = zip(rows[:, : sum(counts)].split(counts, 1), levels, strict=True)
    return [
        level_rows.reshape(len(level_rows), *level.shape[2:], -1).permute(0, 3, 1, 2) for level_rows, level in pairs
    ]


def compute_side_distances(xyxy: Tensor, centres: Tensor) -> Tensor:
    """Return the (..., 4) distances from (..., 2) `centres` to the left, top, right and bottom of `xyxy`."""
    return torch.cat([centres - xyxy[..., :2], xyxy[..., 2:] - centres], -1)


def average_by_objectness(rows: Tensor, objectness: Tensor, anchors_per_cell: int) -> Tensor:
    """Average the anchors of each cell, weighted by the softmax of their objectness.

    Only anchors that match an object learn its box, and a zoom changes which ones match, so two views cannot be
    compared per anchor.

    Args:
        rows: (B, N, C) values of each anchor.
        objectness: (B, N) logits. They receive no gradient.
        anchors_per_cell: Consecutive rows that belong to one cell.

    Returns:
        (B, N / anchors_per_cell, C) values of each cell.
    """
    weights = objectness.detach().unflatten(1, (-1, anchors_per_cell)).softmax(2)
    return (rows.unflatten(1, (-1, anchors_per_cell)) * weights[..., None]).sum(2)


def compute_box_centres(xyxy: Tensor) -> Tensor:
    """Return the (..., 2) centres of the (..., 4) corners `xyxy`."""
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def to_centred(xyxy: Tensor) -> Tensor:
    """Convert (..., 4) corners to centre x, centre y, width and height."""
    return box_convert(xyxy, "xyxy", "cxcywh")


def as_candidates(xywh: Tensor, scores: Tensor) -> Tensor:
    """Assemble the result of `Detector.candidates`.

    Args:
        xywh: (B, N, 4) centre x, centre y, width and height, in pixels.
        scores: (B, N, classes) probabilities.

    Returns:
        (B, 4 + classes, N) candidates.
    """
    return torch.cat([xywh, scores], -1).transpose(1, 2)


def compute_pairwise_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the (M, N) IoU of (M, 4) `boxes` with (N, 4) `others`, for N much larger than M.

    Unlike `torchvision.ops.box_iou`, it keeps each coordinate contiguous for CPU vectorisation, and gives 0 for two
    empty boxes.
    """
    left, top, right, bottom = boxes.T[..., None]
    x1, y1, x2, y2 = others.T.contiguous()
    intersection = (right.minimum(x2) - left.maximum(x1)).clamp_(min=0) * (bottom.minimum(y2) - top.maximum(y1)).clamp_(
        min=0
    )
    return intersection / ((right - left) * (bottom - top) + 1e-6 + (x2 - x1) * (y2 - y1)).sub_(intersection)


def iterate_image_targets(targets: Boxes) -> Iterator[Boxes]:
    """Yield each image of `targets` as (1, M) boxes with minimal padding, to bound the memory of anchor matching."""
    targets = targets.trim_padding()
    for image_index, count in enumerate((targets.classes != PADDING).sum(1).clamp(min=1).tolist()):
        yield targets[image_index : image_index + 1].select_columns(slice(count))


def in_ignored_region(targets: Boxes, points: Tensor) -> Tensor:
    """Test which points lie in an ignored region.

    Args:
        targets: (B, M) padded boxes.
        points: (P, 2) or (B, P, 2) x and y, in pixels.

    Returns:
        A (B, P) mask.
    """
    regions = targets.filter_by_mask(targets.ignored).trim_padding()
    return regions.find_covered_points(points, regions.ignored)[0]


def mask_unannotated_classes(losses: Tensor, targets: Boxes, points: Tensor, positive: Tensor) -> Tensor:
    """Remove the background loss of each class from the tiles whose dataset does not annotate it.

    Args:
        losses: (B, P, classes) per-class losses of P predictions.
        targets: (B, M) padded boxes.
        points: (P, 2) or (B, P, 2) x and y of each prediction, in pixels.
        positive: (B, P) mask of the predictions that are assigned to an object. Their class is known, so they keep
            every loss.

    Returns:
        The (B, P, classes) losses.
    """
    annotated = targets.find_annotated_classes(points)
    return losses if annotated is None else losses * (annotated | positive[..., None])
