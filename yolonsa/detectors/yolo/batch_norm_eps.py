"""Change the eps of BatchNorm layers without changing the function of a network.

Multiplying a convolution by k, and the eps of the BatchNorm after it by k squared, is exact in train and eval mode.
Ultralytics resets eps to 1e-3 when it trains from a file, so files store that form. Training keeps the original scale,
because larger weights lower the effective learning rate.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from yolonsa.detectors.ultralytics_adapter import BATCH_NORM_EPS, Conv


def convert_to_stored_eps(network: nn.Module) -> None:
    """Rescale to eps 1e-3, and record each previous eps for `convert_to_training_eps`.

    Args:
        network: Modified in place.
    """
    for convolution, norm in _find_rescalable_pairs(network):
        if norm.eps != BATCH_NORM_EPS:
            norm.training_eps = norm.eps
            _rescale(convolution, norm, BATCH_NORM_EPS)


def convert_to_training_eps(network: nn.Module) -> None:
    """Rescale to the recorded eps, or else the current one, rounded to 1e-3 times a power of 4.

    After the rounding k is a power of 2, so saving and loading changes no bit. An eps of 1e-5 becomes 1.5625e-5.

    Args:
        network: Modified in place.
    """
    for convolution, norm in _find_rescalable_pairs(network):
        eps = vars(norm).pop("training_eps", norm.eps)
        _rescale(convolution, norm, BATCH_NORM_EPS * 4.0 ** round(math.log(eps / BATCH_NORM_EPS, 4)))


def _find_rescalable_pairs(network: nn.Module) -> Iterator[tuple[nn.Conv2d, Any]]:
    """Yield each convolution whose output is the whole input of a BatchNorm, with that BatchNorm."""
    for parent in network.modules():
        if isinstance(parent, nn.Sequential) or type(parent) is Conv:
            for first, second in pairwise(parent.children()):
                if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                    yield first, second


@torch.no_grad()
def _rescale(convolution: nn.Conv2d, norm: Any, eps: float) -> None:
    variance_scale, norm.eps = eps / norm.eps, eps
    norm.running_var.mul_(variance_scale)
    for tensor in (*convolution.parameters(), norm.running_mean):
        tensor.mul_(math.sqrt(variance_scale))
