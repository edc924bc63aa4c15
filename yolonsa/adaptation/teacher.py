"""The EMA teacher (Eq. 18 of the NSA paper). Its weights are the output of a stage."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from yolonsa.detectors.protocol import Detector


def list_float_tensors(model: nn.Module) -> list[Tensor]:
    """Return the floating-point parameters and buffers of `model`, sharing their storage."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class EmaTeacher:
    """An exponential moving average of a detector: teacher = decay * teacher + (1 - decay) * student.

    Buffers are averaged too, so that the BatchNorm statistics match the averaged weights.

    Args:
        student: The detector to average. Its tensors must be updated in place from then on.
        decay: The teacher's weight in each update. A CUDA graph replaces it by a scalar tensor.
    """

    def __init__(self, student: Detector, decay: float) -> None:
        self.model = deepcopy(student).eval().requires_grad_(False)
        self.decay: float | Tensor = decay
        self._teacher_tensors, self._student_tensors = list_float_tensors(self.model), list_float_tensors(student)

    def update(self) -> None:
        """Apply one EMA update from the student's current tensors."""
        if isinstance(self.decay, Tensor):  # lerp takes no scalar tensor
            differences = torch._foreach_sub(self._student_tensors, self._teacher_tensors)
            torch._foreach_add_(self._teacher_tensors, torch._foreach_mul(differences, 1 - self.decay))
        else:
            torch._foreach_lerp_(self._teacher_tensors, self._student_tensors, 1 - self.decay)

    def is_finite(self) -> bool:
        """Return whether the norm of every teacher tensor is finite. Synchronises with the host."""
        return bool(torch.stack(torch._foreach_norm(self._teacher_tensors)).isfinite().all())
