"""NSA's consistency loss, on predictions (external, Eq. 5) or on features (internal, Eq. 7)."""

from torch import Tensor
from torch.linalg import vector_norm


def compute_consistency_loss(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    """Compute sum_i w_i * mean_c (student_ic - teacher_ic)^2 / max(sum_i w_i, 1), over cells or instances i.

    The mean squared error over channels replaces the paper's L2 norm, as in its authors' implementation.

    Args:
        student: (B, C, ...) values of the student.
        teacher: (B, C, ...) values of the teacher.
        weights: (B, ...) weight of each cell or instance.

    Returns:
        A float32 scalar.
    """
    error = (student.float() - teacher.float()).square().mean(1)
    return (error * weights).sum() / weights.sum().clamp(min=1)


def compute_paper_consistency_loss(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    """Compute the mean over images of ||w * (student - teacher)||_2 / ||w||_1, as printed in Eq. 5 and 7.

    The arguments are those of `compute_consistency_loss`. An image without weights contributes 0.
    """
    norms = vector_norm((weights[:, None] * (student.float() - teacher.float())).flatten(1), dim=1)
    return (norms / weights.flatten(1).sum(1).clamp(min=1e-6)).mean()
