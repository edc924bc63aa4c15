"""The only module that uses undocumented Ultralytics names, so that a new release is adapted to in one file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from ultralytics.cfg import get_cfg
from ultralytics.nn.modules import Conv, Detect
from ultralytics.nn.modules.head import v10Detect
from ultralytics.nn.tasks import DetectionModel, _SafeLoad, yaml_model_load
from ultralytics.utils import LOGGER
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset
from ultralytics.utils.metrics import DetMetrics, Metric

from yolonsa.files import read_yaml

__all__ = ["Conv", "DetMetrics", "DetectionModel", "Metric", "get_cfg"]

BATCH_NORM_EPS = 1e-3  # assigned to every BatchNorm2d when Ultralytics builds a network
OFFICIAL_ASSETS: frozenset[str] = GITHUB_ASSETS_NAMES
OFFICIAL_CHECKPOINTS = sorted(
    name
    for name in OFFICIAL_ASSETS
    if re.match(r"yolov?\d", name) and not re.search(r"-(cls|depth|obb|ocr|pose|seg|sem|world)", name)
)


class HeadBranch(NamedTuple):
    """One branch of a detection head. Each list has a `Sequential` per pyramid level that ends in a `Conv2d`."""

    box_towers: Any
    class_towers: Any


def get_architecture_name(checkpoint_name: str) -> str:
    """Map an official checkpoint to its architecture file.

    Args:
        checkpoint_name: A name in `OFFICIAL_CHECKPOINTS`, such as yolov5n6u.pt or yolov8n-oiv7.pt.

    Returns:
        A name for `load_architecture`, such as yolov5n-p6.yaml or yolov8n.yaml.
    """
    stem = re.sub(r"-(?!spp|tiny).*", "", checkpoint_name.removesuffix(".pt"))
    return re.sub(r"(?<=[nsmlx])6$", "-p6", stem.removesuffix("u")) + ".yaml"


def load_architecture(name: str) -> dict[str, Any]:
    """Read an architecture file and select the scale that its name implies.

    Args:
        name: A path, or the name of a YAML file that Ultralytics ships.

    Returns:
        The architecture for `build_network`.
    """
    with _suppress_warnings():
        return yaml_model_load(name)


def download_checkpoint(path: Path) -> Path:
    """Download an official checkpoint unless it exists.

    Args:
        path: The destination. Its file name selects the checkpoint.

    Returns:
        The path of the existing file.
    """
    with _suppress_warnings():
        return Path(attempt_download_asset(path, retry=1)).resolve(strict=True)


def read_checkpoint(path: Path, allowed_classes: list[Any]) -> dict[str, Any]:
    """Unpickle a checkpoint without running code from it.

    Args:
        path: A .pt file.
        allowed_classes: Classes to allow in addition to the layers of PyTorch and Ultralytics.

    Returns:
        The checkpoint, with its tensors on the CPU.
    """
    # Not torch_safe_load, which rewrites some paths and then requests them from GitHub.
    _SafeLoad.register(path)
    with torch.serialization.safe_globals(allowed_classes):
        return dict(torch.load(path, "cpu", weights_only=True))


def get_stored_network(checkpoint: dict[str, Any]) -> Any:
    """Select the network that Ultralytics would predict with.

    Args:
        checkpoint: The result of `read_checkpoint`.

    Returns:
        The EMA or else the model, and of a distillation pair its student. None if there is neither.
    """
    network: Any = checkpoint.get("ema") or checkpoint.get("model")
    if hasattr(network, "student_model"):
        network._remove_feature_hooks()
        return network.student_model
    return network


def build_network(architecture: dict[str, Any], names: list[str]) -> DetectionModel:
    """Build a randomly initialised network for RGB images.

    Args:
        architecture: The content of an architecture file.
        names: The class names.

    Returns:
        The network, in train mode.
    """
    with _suppress_warnings():
        network = DetectionModel(deepcopy(architecture) | {"nc": len(names)}, verbose=False)
    network.names = dict(enumerate(names))
    return network


def copy_weights(source: DetectionModel, destination: DetectionModel) -> None:
    """Copy every tensor whose shape matches, and every BatchNorm eps.

    Args:
        source: A trained network.
        destination: A network of the same architecture. Its class towers take the width of those of `source`.
    """
    destination.load(source, verbose=False)
    source_layers = dict(source.named_modules())
    for name, layer in destination.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and name in source_layers:
            layer.eps = source_layers[name].eps


def is_detection_network(network: Any) -> bool:
    """Return whether `network` is a YOLO whose head predicts only boxes and a fixed list of classes."""
    return isinstance(network, DetectionModel) and type(network.model[-1]) in (Detect, v10Detect)


def get_head_branches(head: Any) -> dict[str, HeadBranch]:
    """List the branches of a detection head.

    Args:
        head: The last layer of a detection network.

    Returns:
        The one-to-many branch as "many" and the one-to-one branch as "one". A head has one of them or both.
    """
    return {
        name: HeadBranch(box_towers, getattr(head, f"{prefix}cv3"))
        for name, prefix in (("many", ""), ("one", "one2one_"))
        if (box_towers := getattr(head, f"{prefix}cv2", None)) is not None
    }


def split_conv_block(block: Any) -> tuple[Any, nn.Module]:
    """Return the convolution of a tower's layer, and the normalisation and activation that follow it."""
    convolution, *others = block.children() if isinstance(block, Conv) else [block]
    return convolution, nn.Sequential(*others)


def remove_one_to_many_branch(head: Any) -> None:
    """Leave only the NMS-free branch of `head`, as Ultralytics' fusion does."""
    head.cv2 = head.cv3 = None


def get_bin_count(head: Any) -> int:
    """Return how many distance bins `head` predicts for each side of a box. 1 means direct regression."""
    return head.reg_max


def split_layers(network: DetectionModel) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """Return the layers of the backbone, the neck and the head of `network`."""
    layers, backbone_depth = list(network.model), len(network.yaml["backbone"])
    return layers[:backbone_depth], layers[backbone_depth:-1], layers[-1:]


def compute_head_inputs(network: DetectionModel, images: Tensor) -> list[Tensor]:
    """Run the backbone and the neck.

    Args:
        network: A detection network.
        images: A (B, 3, H, W) batch.

    Returns:
        One feature map per pyramid level.
    """
    *body, head = network.model
    results = [images]
    for layer in body:
        results.append(layer(_select_inputs(layer, results)))
    return _select_inputs(head, results)


def read_coco_names() -> list[str]:
    """Return the 80 COCO class names, in the order of the class indices."""
    return list(read_yaml(Path(str(files("ultralytics") / "cfg/datasets/coco.yaml")))["names"].values())


def list_export_formats() -> list[str]:
    """Return the values of `format=` that the Ultralytics exporter accepts."""
    from ultralytics.engine.exporter import export_formats

    return list(export_formats()["Argument"][1:])


def list_export_arguments(format_name: str) -> list[str]:
    """Return the keys, such as `nms` and `opset`, that the Ultralytics exporter applies for `format_name`."""
    from ultralytics.engine.exporter import export_formats

    table = export_formats()
    return list(table["Arguments"][table["Argument"].index(format_name)])


def export_network(network: DetectionModel, weights_path: Path, options: dict[str, Any]) -> Path:
    """Run the Ultralytics exporter.

    Args:
        network: The network to export.
        weights_path: Gives the output directory and the stem of the output. The file need not exist.
        options: The arguments of `yolo export`.

    Returns:
        The exported file or directory.
    """
    from ultralytics.engine.exporter import Exporter

    network.pt_path, network.task = str(weights_path), "detect"
    return Path(Exporter(overrides=options)(model=network))


def read_export_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that the export at `path` embeds, or an empty dictionary for any other file."""
    from ultralytics.nn.backends.base import BaseBackend

    return BaseBackend.read_metadata(path)


def _select_inputs(layer: Any, results: list[Tensor]) -> Any:
    """Select the inputs of `layer`. `layer.f` holds their layer indices, and `results[0]` is the image batch."""
    if isinstance(layer.f, int):
        return results[layer.f + (layer.f >= 0)]
    return [results[index + (index >= 0)] for index in layer.f]


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    level = LOGGER.level
    LOGGER.setLevel(logging.ERROR)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
