"""Fusion of convolutions with batch normalisation, for inference."""

from collections import defaultdict
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from yolonsa.detectors.protocol import Detector


def fuse_conv_bn(detector: Detector) -> Detector:
    """Return an eval-mode copy of `detector`, with each batch normalisation fused into the preceding convolution."""
    fused = deepcopy(detector).eval().requires_grad_(False)
    for parent, name, conv in _find_fusable_pairs(fused):
        norm = getattr(parent, name)
        statistics = (norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5), norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        setattr(parent, name, nn.Identity())
    return fused


def _find_fusable_pairs(detector: Detector) -> list[tuple[nn.Module, str, nn.Conv2d]]:
    """Return (parent, norm name, convolution) for each norm whose input is exactly the preceding sibling's output.

    A traced forward pass excludes blocks with an operation between the two, independently of the architecture.
    """
    pairs = []
    for parent in detector.modules():
        for (_, conv), (name, norm) in pairwise(parent.named_children()):
            is_leaf_norm = getattr(norm, "running_var", None) is not None and not any(True for _ in norm.children())
            if type(conv) is nn.Conv2d and is_leaf_norm:
                pairs.append((parent, name, conv, norm))
    traced_tensors: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record_tensor(module: nn.Module, inputs: Any, output: Tensor) -> None:
        traced_tensors[module].append(output if isinstance(module, nn.Conv2d) else inputs[0])

    hooks = [module.register_forward_hook(record_tensor) for pair in pairs for module in pair[2:]]
    if pairs:
        image_size = 2 * detector.stride
        with torch.no_grad():
            detector(torch.zeros(1, 3, image_size, image_size, device=pairs[0][2].weight.device))
    for hook in hooks:
        hook.remove()
    return [
        (parent, name, conv)
        for parent, name, conv, norm in pairs
        if traced_tensors[conv] and list(map(id, traced_tensors[conv])) == list(map(id, traced_tensors[norm]))
    ]
