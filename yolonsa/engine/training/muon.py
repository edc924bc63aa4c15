"""Muon (Jordan et al., 2024) for convolution filters, and AdamW for all other parameters.

A few singular vectors dominate a filter's gradient. Muon equalises the singular values of the update, so randomly
initialised layers converge in fewer steps.

`timm.optim.Muon` is no substitute: `GradScaler` must synchronise with the device to skip its non-finite steps, and its
bfloat16 iteration is many times slower on a CPU without native bfloat16.
"""

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor

MIN_CHANNELS, MAX_CHANNELS = 16, 512  # depthwise filters and class outputs do not benefit, and wider ones are too slow
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
UPDATE_RMS = 0.5  # the root mean square of an update, relative to the learning rate. AdamW's is about 0.2


def is_muon_parameter(parameter: Tensor) -> bool:
    """Return whether `parameter` is a convolution filter whose channel counts suit Muon."""
    return parameter.ndim == 4 and MIN_CHANNELS <= min(parameter.shape[:2]) <= MAX_CHANNELS


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Bring each singular value of `matrices` (N, rows, columns) close to 1, by Newton-Schulz iteration.

    Each step multiplies by a polynomial of the Gram matrix. The steps are composed on those (rows, rows) matrices,
    which takes less than half the arithmetic for a 3 x 3 filter.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, factors = matrices @ matrices.mT, list[Tensor]()
    for _ in range(NEWTON_SCHULZ_STEPS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal(dim1=1, dim2=2).add_(linear)
    return reduce(torch.bmm, reversed(factors)) @ matrices


class Muon(torch.optim.AdamW):
    """Applies Muon to the parameter groups with `muon=True`, and AdamW to the others."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient."""
        # GradScaler sets `found_inf` on a fused optimiser, which must itself skip a step with non-finite gradients.
        is_finite = 1 - getattr(self, "found_inf", torch.zeros(()))
        for group in (group for group in self.param_groups if group["muon"]):
            parameters_by_shape = defaultdict(list)
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_filters(parameters, group, is_finite)
        return super().step(closure)

    def _update_filters(self, parameters: list[Any], group: dict[str, Any], is_finite: Tensor) -> None:
        """Update `parameters`, which have one shape, as a batch. `is_finite` is a scalar tensor of 0 or 1."""
        for parameter in (parameter for parameter in parameters if not self.state[parameter]):
            # AdamW's `load_state_dict` requires a `step` entry.
            self.state[parameter] = {"step": torch.zeros(()), "momentum": torch.zeros_like(parameter)}
        momentum_buffers, beta = [self.state[parameter]["momentum"] for parameter in parameters], group["betas"][0]
        gradients = torch.stack([parameter.grad for parameter in parameters]).nan_to_num_(0, 0, 0).mul_(is_finite)
        momenta = gradients.add(torch.stack(momentum_buffers), alpha=beta)
        torch._foreach_copy_(momentum_buffers, list(momenta))
        directions = orthogonalise_matrices(gradients.add_(momenta, alpha=beta).flatten(2))
        scale = UPDATE_RMS * max(directions.shape[1:]) ** 0.5
        updates = directions.mul_(-group["lr"] * scale * is_finite).reshape(gradients.shape)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, list(updates))
        for parameter in parameters:
            parameter.grad = None  # so that AdamW skips it
