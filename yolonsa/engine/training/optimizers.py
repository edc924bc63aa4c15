"""A stage's optimiser, parameter groups and learning rate schedule."""

import math
from collections import defaultdict

import torch
from torch import nn

from yolonsa.detectors.protocol import Detector
from yolonsa.engine.training.muon import Muon, is_muon_parameter
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Stage

DEFAULT_SGD_LR = 0.01
ADAM_BETA2 = 0.99


def build_optimizer(detector: Detector, stage: Stage, pretrained: bool) -> torch.optim.Optimizer:
    """Build a fused optimiser, which skips a step with non-finite gradients without synchronising with the device.

    Args:
        detector: The student. Its frozen parameters are left out.
        stage: The source of `optimizer`, `lr0`, `lr_scale`, the multipliers, `momentum` and `weight_decay`.
        pretrained: Whether the backbone is pretrained. Its learning rate is then scaled, and it never uses Muon.

    Returns:
        An optimiser whose parameter groups hold their peak learning rate under `peak`.

    Raises:
        YolonsaError: If every parameter is frozen.
    """
    peak_lr = stage.lr_scale * (stage.lr0 or (DEFAULT_SGD_LR if stage.optimizer == "SGD" else detector.lr0))
    uses_muon = stage.optimizer == "Muon" or (stage.optimizer == "auto" and detector.untrained_neck)
    grouped_parameters: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    class_parameters = {parameter for layer in detector.list_class_layers() for parameter in layer.parameters()}
    for part, modules in detector.parts().items():
        is_pretrained_part = pretrained and part == "backbone"
        part_lr = peak_lr * (stage.backbone_lr if is_pretrained_part else 1)
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            if parameter.requires_grad:
                lr = part_lr * (stage.class_lr if parameter in class_parameters else 1)
                weight_decay = stage.weight_decay if parameter.ndim > 1 else 0
                is_muon = uses_muon and not is_pretrained_part and is_muon_parameter(parameter)
                grouped_parameters[lr, weight_decay, is_muon].append(parameter)
    if not grouped_parameters:
        raise YolonsaError(f"Stage '{stage.name}' has no trainable parameters. Remove a part from freeze=.")
    groups = [
        {"params": parameters, "peak": lr, "weight_decay": weight_decay, "muon": is_muon}
        for (lr, weight_decay, is_muon), parameters in grouped_parameters.items()
    ]
    if stage.optimizer == "SGD":
        return torch.optim.SGD(groups, peak_lr, stage.momentum, nesterov=stage.sgd_loss == "sum", fused=True)
    return (Muon if uses_muon else torch.optim.AdamW)(groups, peak_lr, (stage.momentum, ADAM_BETA2), fused=True)


def compute_lr_factor(stage: Stage, step: float, step_count: int, warmup_steps: float) -> float:
    """Return the fraction of the peak learning rate at `step` of `step_count`: a warmup, times a decay to `lrf`."""
    warmup_factor = min(1, (step + 1) / max(1, warmup_steps))
    decayed_steps = step_count * (1 - math.cos(math.pi * step / step_count)) / 2 if stage.cos_lr else step
    return warmup_factor * (1 - (1 - stage.lrf) * decayed_steps / step_count)
