"""Measures of a labeller's reliability for each class that need no label of a target val image."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from yolonsa.datasets.records import Record
from yolonsa.engine.labellers.fusion import map_classes
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation

MATCH_IOU = 0.5
NEIGHBOUR_COUNT = 3


def compute_stability(first: list[Record], second: list[Record], class_index: int) -> float:
    """Return the fraction of one class's score that two predictions for the same images share.

    Args:
        first: Scored boxes.
        second: The same model's boxes at another scale.
        class_index: The class, as both predictions number it.

    Returns:
        From 0 to 1. It is 0 if neither prediction has a box of the class.
    """
    shared_score = total_score = 0.0
    for pair in zip(*(map_classes(records, {class_index: 0}) for records in (first, second)), strict=True):
        first_scores, second_scores = (torch.as_tensor(record.scores) for record in pair)
        is_match = box_iou(*(torch.from_numpy(record.boxes) for record in pair)) > MATCH_IOU
        total_score += float(first_scores.sum() + second_scores.sum())
        if is_match.any():
            shared = first_scores[:, None].minimum(second_scores) * is_match
            shared_score += float(shared.amax(0).sum() + shared.amax(1).sum())
    return shared_score / total_score if total_score else 0.0


def compute_ap50(names: list[str], labelled: list[Record], predicted: list[Record]) -> float:
    """Return the AP50 in percent of the scored boxes `predicted` against the true labels of the same images."""
    detections = [Detections(record.boxes, record.classes, np.asarray(record.scores)) for record in predicted]
    return Evaluation(names, labelled, detections).score.ap50


def find_agreeing_class(labelled: list[Record], predicted: list[Record], class_index: int) -> tuple[int, float] | None:
    """Find the model's class that reproduces the true boxes of one class best.

    Args:
        labelled: Images with true labels, in the classes of the data.
        predicted: The model's boxes for the same images, in its own classes.
        class_index: The class of the data.

    Returns:
        The model's class and its AP50 in percent, or None if there is no true box or no predicted one.
    """
    masks = [record.classes == class_index for record in labelled]
    truth = [
        Record(record.image, record.boxes[mask], np.zeros(mask.sum(), np.int16))
        for record, mask in zip(labelled, masks, strict=True)
    ]
    candidates = {index for record in predicted for index in record.classes.tolist()}
    if not candidates or not any(mask.any() for mask in masks):
        return None
    ap50_by_index = {
        index: compute_ap50([""], truth, map_classes(predicted, {index: 0})) for index in sorted(candidates)
    }
    return max(ap50_by_index.items(), key=lambda item: item[1])


def compute_separability(embeddings: Tensor, classes: Tensor, group_indices: Tensor) -> float | None:
    """Return how much better than chance an object's nearest neighbours predict its class.

    Args:
        embeddings: (N, C) unit vectors.
        classes: (N,) true classes.
        group_indices: (N,) objects of one group are not neighbours, since they may be copies of each other.

    Returns:
        Cohen's kappa: 1 for a perfect prediction and 0 for chance. None with one class, or too few objects.
    """
    is_excluded = group_indices[:, None] == group_indices
    if len(classes.unique()) < 2 or (~is_excluded).sum(1).min() < NEIGHBOUR_COUNT:
        return None
    neighbours = (embeddings @ embeddings.T).masked_fill(is_excluded, -2).topk(NEIGHBOUR_COUNT).indices
    accuracy = (classes[neighbours] == classes[:, None]).float().mean()
    chance = (classes.bincount() / len(classes)).square().sum()
    return float((accuracy - chance) / (1 - chance))
