"""Adapt the weights of a trained YOLO network to other classes and to RGB input."""

from typing import Any

import torch
from torch import nn

from yolonsa.class_names import match_names
from yolonsa.detectors.ultralytics_adapter import DetectionModel, copy_weights, get_head_branches
from yolonsa.errors import YolonsaError

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # OpenCV's conversion from RGB to grayscale


@torch.no_grad()
def transfer_weights(source: DetectionModel, destination: DetectionModel) -> None:
    """Copy the weights, matching the class outputs by name. Classes that `source` lacks are initialised.

    If the class counts are equal and no name matches, the classes count as renamed and are copied by index.

    Args:
        source: A trained network.
        destination: A newly built network of the same architecture, modified in place.
    """
    initial_biases = [layer.bias.clone() for layer in list_class_layers(destination)]
    copy_weights(source, destination)
    matches = match_names(destination.names.values(), source.names.values())
    if not matches and len(source.names) == len(destination.names):
        matches = {index: index for index in source.names}
    rows, source_rows = list(matches), list(matches.values())
    layers = zip(list_class_layers(destination), list_class_layers(source), initial_biases, strict=True)
    for layer, source_layer, initial_bias in layers:
        layer.reset_parameters()
        layer.bias.copy_(initial_bias)
        layer.weight[rows], layer.bias[rows] = source_layer.weight[source_rows], source_layer.bias[source_rows]


def convert_to_rgb_input(network: DetectionModel, source_name: str) -> None:
    """Fold the conversion to grayscale into the first convolution of a one-channel network.

    Args:
        network: Modified in place. A three-channel network is left unchanged.
        source_name: The file that an error message names.

    Raises:
        YolonsaError: If the network takes neither one channel nor three.
    """
    channel_count = network.yaml.get("channels", 3)
    if channel_count not in (1, 3):
        raise YolonsaError(f"{source_name} takes images of {channel_count} channels. Use a model for 1 or 3 channels.")
    if channel_count == 1:
        first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        weight = first.weight.detach()[:, :, None] * torch.tensor(LUMA_WEIGHTS)[:, None, None]
        first.weight = nn.Parameter(weight.flatten(1, 2), first.weight.requires_grad)
        first.in_channels *= 3
        network.yaml["channels"] = 3


def list_class_layers(network: DetectionModel) -> list[Any]:
    """Return the last layer of each class tower of each branch of the head."""
    return [tower[-1] for branch in get_head_branches(network.model[-1]).values() for tower in branch.class_towers]
