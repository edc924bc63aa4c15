"""Freezing of layers, including their BatchNorm statistics."""

from collections.abc import Iterable

import torch
from torch import nn

from yolonsa.detectors.protocol import Detector
from yolonsa.errors import YolonsaError

STEM_STRIDE = 4
PROBE_IMAGE_SIZE = 128


def find_frozen_modules(detector: Detector, names: Iterable[str]) -> list[nn.Module]:
    """Return the modules of `freeze=`, whose `names` are parts, layer indices, or paths such as "23.cv2".

    Raises:
        YolonsaError: `detector` has no such layer, or no parameter would remain trainable.
    """
    parts, layers = {str(part): modules for part, modules in detector.parts().items()}, detector.list_layers()
    modules: list[nn.Module] = []
    for name in names:
        try:
            modules += parts[name] if name in parts else [nn.ModuleList(layers).get_submodule(name)]
        except AttributeError:
            valid_names = (
                f"Its layers are 0 to {len(layers) - 1}" if layers else "Name its parts, as in freeze=backbone"
            )
            raise YolonsaError(f"freeze=: the model has no layer {name}. {valid_names}.") from None
    if set(detector.parameters()) <= set(nn.ModuleList(modules).parameters()):
        raise YolonsaError("freeze= leaves no trainable parameters. Freeze fewer parts or layers.")
    return modules


def freeze_modules(modules: list[nn.Module]) -> None:
    """Disable gradients and running-statistics updates for `modules`."""
    for module in modules:
        module.requires_grad_(False).eval()


@torch.no_grad()
def find_stem_layers(detector: Detector) -> list[nn.Module]:
    """Return the backbone's layers up to the last with an input stride of at most 4. `detector` is set to eval mode.

    They have few parameters, but their large feature maps take a third of a small network's step.
    """
    backbone = (layer for module in detector.parts()["backbone"] for layer in module.modules())
    layers = [layer for layer in backbone if list(layer.parameters(recurse=False))]
    calls: list[tuple[nn.Module, int]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda module, inputs: calls.append((module, inputs[0].shape[-1])))
        for layer in layers
    ]
    if layers:
        detector.eval()(next(detector.parameters()).new_zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE))
    for hook in hooks:
        hook.remove()
    layer_count = max(
        (index + 1 for index, (_, width) in enumerate(calls) if width * STEM_STRIDE >= PROBE_IMAGE_SIZE), default=0
    )
    return [layer for layer, _ in calls[:layer_count]]
