"""SHOT's information maximisation loss, applied to detection candidates."""

import torch
from torch import Tensor


def compute_information_loss(scores: Tensor, top_count: int = 32) -> Tensor:
    """Compute mean_i H(q_i) - H(mean_i q_i), which is lowest for confident and diverse predictions.

    q_i is the class scores of candidate i and its background probability, normalised to sum to 1.

    Args:
        scores: (B, classes, N) class probabilities.
        top_count: Highest-scoring candidates used per image. Background would dominate a mean over all of them.

    Returns:
        A float32 scalar.
    """
    scores = scores.float()
    top_scores = scores.take_along_dim(scores.amax(1, keepdim=True).topk(min(top_count, scores.shape[2])).indices, 2)
    probabilities = torch.cat([top_scores, 1 - top_scores.amax(1, keepdim=True)], 1)
    probabilities = (probabilities / probabilities.sum(1, keepdim=True)).mT.flatten(0, 1)
    return _compute_entropy(probabilities).mean() - _compute_entropy(probabilities.mean(0))


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-8).log()).sum(-1)
