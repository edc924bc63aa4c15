"""YOLO's detection loss on padded boxes, with ignored regions, soft labels and no host synchronisation."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from yolonsa.boxes import Boxes
from yolonsa.detectors.geometry import cell_centres, mask_unannotated_classes
from yolonsa.detectors.yolo.assigner import assign_cells, compute_complete_iou

BOX_GAIN, CLASS_GAIN, SIDE_GAIN = 7.5, 0.5, 1.5
ONE_TO_MANY_TOP_COUNT, ONE_TO_ONE_TOP_COUNT = 10, 7


def create_anchor_points(maps: list[Tensor], level_strides: list[float]) -> tuple[Tensor, Tensor]:
    """Create the cell grid on the device of `maps`, avoiding the blocking copy that Ultralytics makes.

    Args:
        maps: One (B, C, h, w) map per pyramid level.
        level_strides: The stride of each level.

    Returns:
        The (N, 2) cell centres in cells and the (N, 1) strides, for the N cells of all levels.
    """
    centres = [cell_centres(level, 1) for level in maps]
    strides = [
        torch.full_like(level_centres[:, :1], stride)
        for level_centres, stride in zip(centres, level_strides, strict=True)
    ]
    return torch.cat(centres), torch.cat(strides)


def decode_dfl(sides: Tensor) -> Tensor:
    """Decode side distributions to their expected distances.

    Args:
        sides: (B, 4 * bins, N) logits. With one bin, the values are the distances.

    Returns:
        (B, 4, N) float32 distances to the left, top, right and bottom, in cells.
    """
    bin_count = sides.shape[1] // 4
    if bin_count == 1:
        return sides.float()
    probabilities = sides.float().transpose(1, 2).unflatten(2, (4, bin_count)).softmax(3)
    return (probabilities * torch.arange(bin_count, device=sides.device)).sum(3).transpose(1, 2)  # ONNX has no mT


def _decode_corners(sides: Tensor, centres: Tensor) -> Tensor:
    """Return (4, B, N) corners in cells, from (B, 4 * bins, N) logits and (2, B or 1, N) centres."""
    left_top, right_bottom = decode_dfl(sides).transpose(0, 1).contiguous().chunk(2)
    return torch.cat([centres - left_top, centres + right_bottom])


def create_dfl_bias(bin_count: int) -> Tensor:
    """Return (4 * bin_count,) biases that initialise each side at about 1 cell from the centre.

    Ultralytics initialises at 7.5 cells. A cell's target score scales with its current IoU, so with that initialisation
    small objects give almost no gradient for hundreds of steps.
    """
    return -0.6 * torch.arange(bin_count).repeat(4)


def decode_boxes(sides: Tensor, centres: Tensor) -> Tensor:
    """Return the (B, 4, N) centre and size in cells, from (B, 4 * bins, N) logits and (N, 2) cell centres."""
    left_top, right_bottom = decode_dfl(sides).chunk(2, 1)
    return torch.cat([centres.T + (right_bottom - left_top) / 2, left_top + right_bottom], 1)


def decode_candidates(sides: Tensor, logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Decode the head's outputs to the layout of `Detector.candidates`.

    Args:
        sides: (B, 4 * bins, N) logits of the distances to the box sides.
        logits: (B, classes, N) class logits.
        centres: (N, 2) cell centres, in cells.
        strides: (N, 1) stride of each cell.

    Returns:
        (B, 4 + classes, N): centre x, centre y, width and height in pixels, then the class probabilities.
    """
    return torch.cat([decode_boxes(sides, centres) * strides.T, logits.float().sigmoid()], 1)


def compute_yolo_loss(
    sides: Tensor,
    logits: Tensor,
    centres: Tensor,
    strides: Tensor,
    level_strides: list[float],
    size: tuple[int, int],
    targets: Boxes,
    one_to_one: bool = False,
) -> dict[str, Tensor]:
    """Compute Ultralytics' detection loss, divided by the batch size.

    Args:
        sides: (B, 4 * bins, N) logits of the distances to the box sides.
        logits: (B, classes, N) class logits.
        centres: (N, 2) cell centres, in cells.
        strides: (N, 1) stride of each cell.
        level_strides: The distinct strides, ascending.
        size: Image height and width.
        targets: (B, M) padded boxes. A box's score scales its target.
        one_to_one: Whether each object is assigned a single cell.

    Returns:
        The weighted scalar terms `box`, `class` and `sides`.
    """
    with torch.autocast(sides.device.type, enabled=False):
        sides, logits, points, strides = sides.float(), logits.float(), centres * strides, strides[:, 0]
        objects = targets.filter_by_mask(targets.objects)
        if sides.is_cpu:  # dropping the padding changes no value, and only an accelerator needs static shapes
            targets, objects = targets.trim_padding(), objects.trim_padding()
        top_count = ONE_TO_ONE_TOP_COUNT if one_to_one else ONE_TO_MANY_TOP_COUNT
        predicted = _decode_corners(sides.detach(), centres.T[:, None]) * strides
        scores, bin_count = logits.detach().sigmoid().contiguous(), sides.shape[1] // 4
        assignment = assign_cells(
            scores, predicted, points.T.contiguous(), strides, objects, level_strides, bin_count, top_count, one_to_one
        )
        matched = objects.gather(assignment.object_indices)
        quality = assignment.quality * matched.scores
        normaliser = quality.sum().clamp(min=1)

        ignored, on_object = targets.find_covered_points(points, targets.ignored, targets.objects)
        positive = quality > 0
        is_trained = positive | on_object | ~ignored
        # Binary cross-entropy is softplus(logit) - target * logit, and a cell has a target for at most one class.
        matched_logits = logits.take_along_dim(matched.classes.clamp(min=0)[:, None], 1)[:, 0]
        negative_losses = mask_unannotated_classes(softplus(logits).mT, targets, points, positive).mT
        class_loss = (negative_losses.sum(1) * is_trained - matched_logits * quality).sum() / normaliser

        # Only assigned cells have a box loss, so the backward pass need not decode the others.
        weights, cells = quality.topk(min(top_count * objects.classes.shape[1], len(centres)))
        sides = sides.mT[torch.arange(len(sides), device=sides.device)[:, None], cells].mT
        centres, strides = centres[cells].permute(2, 0, 1), strides[cells]
        matched = matched.gather(cells)
        weights = weights if matched.box_weights is None else weights * matched.box_weights
        expected = matched.xyxy.permute(2, 0, 1) / strides
        box_errors = 1 - compute_complete_iou(_decode_corners(sides, centres), expected)
        distances = torch.cat([centres - expected[:2], expected[2:] - centres]).transpose(0, 1)
        if bin_count > 1:
            side_errors = _compute_distribution_loss(sides, distances)
        else:
            errors = (sides - distances).abs()
            side_errors = (errors[:, 0::2] / size[1] + errors[:, 1::2] / size[0]).sum(1) * strides / 4
        box_loss, side_loss = ((errors * weights).sum() / normaliser for errors in (box_errors, side_errors))
    return {"box": BOX_GAIN * box_loss, "class": CLASS_GAIN * class_loss, "sides": SIDE_GAIN * side_loss}


def _compute_distribution_loss(sides: Tensor, distances: Tensor) -> Tensor:
    """Return the (B, K) distribution focal loss (Li et al., 2020) of (B, 4 * bins, K) logits for (B, 4, K) targets."""
    log_probabilities = sides.mT.unflatten(2, (4, -1)).log_softmax(3)
    bin_count = log_probabilities.shape[3]
    offsets = distances.mT.clamp(0, bin_count - 1.01)[..., None] - torch.arange(bin_count, device=sides.device)
    return -(log_probabilities * (1 - offsets.abs()).clamp(min=0)).sum(3).mean(2)
