"""Rescore a labeller's detections by the similarity of their foundation features.

A head trained on renders produces false positives on real backgrounds that are absent from its training data. Their
embeddings are less similar to those of labelled objects than the embeddings of true positives are. Detections with
similar embeddings usually show the same kind of object, so averaging their scores reduces noise.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torchvision.ops import roi_align

from yolonsa.boxes import Boxes

CENTRE_CROP_FRACTION = 0.7  # of a box's sides: its corners are mostly background
EXEMPLAR_COUNT, NEIGHBOUR_COUNT = 10, 20
MAX_REFERENCE_COUNT = 10_000  # keeps the cost linear in the number of boxes


def pool_roi_embeddings(features: Tensor, boxes: Boxes, patch_size: int) -> Tensor:
    """Average the features in the centre of each object.

    Args:
        features: (B, C, h, w) encoder features.
        boxes: (B, M) boxes in pixels. Padding and ignored regions are skipped.
        patch_size: Stride of `features`, in pixels.

    Returns:
        (N, C) L2-normalised embeddings of the N objects, ordered by image.
    """
    image_indices, box_indices = boxes.objects.nonzero(as_tuple=True)
    top_left, bottom_right = boxes.xyxy[image_indices, box_indices].chunk(2, 1)
    margin = (bottom_right - top_left) * (1 - CENTRE_CROP_FRACTION) / 2
    regions = torch.cat([image_indices[:, None], top_left + margin, bottom_right - margin], 1)
    return normalize(roi_align(features.float(), regions, 1, 1 / patch_size, 3, aligned=True).flatten(1))


def rescore_by_similarity(
    scores: Tensor, classes: Tensor, embeddings: Tensor, exemplar_classes: Tensor, exemplar_embeddings: Tensor
) -> Tensor:
    """Lower the scores of detections that are dissimilar to labelled objects, and smooth scores among neighbours.

    Args:
        scores: (N,) detection scores.
        classes: (N,) detection classes.
        embeddings: (N, C), from `pool_roi_embeddings`.
        exemplar_classes: (E,) classes of labelled objects.
        exemplar_embeddings: (E, C) embeddings of labelled objects.

    Returns:
        (N,) new scores. A class with too few detections or exemplars keeps its scores.
    """
    scores = scores.clone()
    for class_index in classes.unique():
        in_class, exemplars = classes == class_index, exemplar_embeddings[exemplar_classes == class_index]
        class_scores, class_embeddings = scores[in_class], embeddings[in_class]
        if len(exemplars) <= EXEMPLAR_COUNT or len(class_scores) < 5 * NEIGHBOUR_COUNT:
            continue
        neighbours = _find_nearest_neighbours(class_embeddings, class_embeddings, NEIGHBOUR_COUNT)[1]
        similarity = (
            _find_nearest_neighbours(class_embeddings, exemplars, EXEMPLAR_COUNT)[0].mean(1)[neighbours].mean(1)
        )
        mean = (similarity * class_scores).sum() / class_scores.sum()
        standard_deviation = (((similarity - mean).square() * class_scores).sum() / class_scores.sum()).sqrt()
        # Normalised by the variation among exemplars, so that a smaller difference barely changes a score.
        exemplar_deviation = (
            _find_nearest_neighbours(exemplars, exemplars, EXEMPLAR_COUNT + 1)[0][:, 1:].mean(1).std().clamp(min=0.02)
        )
        class_scores = class_scores * ((similarity - mean - standard_deviation) / exemplar_deviation).clamp(max=0).exp()
        scores[in_class] = (class_scores * class_scores[neighbours].mean(1)).sqrt()
    return scores


def _find_nearest_neighbours(embeddings: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the (N, count) cosine similarities and indices of the `references` nearest to each embedding."""
    step = -(-len(references) // MAX_REFERENCE_COUNT)
    results = [(chunk @ references[::step].T).topk(count) for chunk in embeddings.split(2048)]
    return torch.cat([result.values for result in results]), step * torch.cat([result.indices for result in results])
