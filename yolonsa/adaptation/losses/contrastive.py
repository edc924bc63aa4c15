"""NSA's instance graph and its contrastive loss (Eq. 12 to 17)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from yolonsa.adaptation.losses.pixel_weights import BACKGROUND

MASKED_LOGIT = -1e4  # finite, with a softmax probability of 0


def compute_contrastive_loss(
    student: Tensor, teacher: Tensor, classes: Tensor, class_count: int, negative_count: int, temperature: float
) -> Tensor:
    """Compute the mean over object nodes of -log(exp(D_i,c_i) / (sum_k exp(D_ik) + sum_j exp(D_ij))).

    D is the cosine similarity, divided by `temperature`, between student node i and either the teacher's centroid of
    class k in this batch or a teacher background node j.

    Args:
        student: (N, C) node features of the student.
        teacher: (N, C) node features of the teacher.
        classes: (N,) class index or `BACKGROUND`. Any other negative value excludes the node.
        class_count: Number of classes.
        negative_count: Number of most similar background nodes that each node is contrasted with.
        temperature: Softmax temperature.

    Returns:
        A scalar, 0 if no node is an object.
    """
    student, teacher = normalize(student.float(), dim=1), teacher.float()
    class_masks = (classes[:, None] == torch.arange(class_count, device=classes.device)).float()
    centre_logits = student @ normalize(class_masks.T @ teacher, dim=1).T / temperature  # Eq. 13 and 14
    node_logits = student @ normalize(teacher, dim=1).T / temperature  # Eq. 12 and 15
    background_logits = (
        node_logits.masked_fill(classes != BACKGROUND, MASKED_LOGIT).topk(min(negative_count, len(classes))).values
    )
    logits = torch.cat([centre_logits.masked_fill(class_masks.sum(0) == 0, MASKED_LOGIT), background_logits], 1)
    objects = classes >= 0
    return (cross_entropy(logits, classes.clamp(min=0), reduction="none") * objects).sum() / objects.sum().clamp(min=1)
