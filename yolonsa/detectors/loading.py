"""Build or load a detector from the value of `model=`. Loading never executes code from a weights file."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidual
from torchvision.ops import Conv2dNormActivation, SqueezeExcitation

from yolonsa.detectors import ultralytics_adapter as adapter
from yolonsa.detectors import zoo
from yolonsa.detectors.architectures import darknet
from yolonsa.detectors.hub import IMAGENET_MEAN, IMAGENET_STD, format_error, load_timm_backbone
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.ultralytics_adapter import DetectionModel
from yolonsa.detectors.yolo.batch_norm_eps import convert_to_training_eps
from yolonsa.detectors.yolo.detector import FORMAT, YoloDetector, initialise_dfl_bias
from yolonsa.detectors.yolo.transfer import convert_to_rgb_input, transfer_weights
from yolonsa.errors import YolonsaError, build_unknown_name_error
from yolonsa.files import get_cache_directory, list_builtin_configs, read_yaml

BACKBONE_LAYERS: list[Any] = [InvertedResidual, Conv2dNormActivation, SqueezeExcitation]
ULTRALYTICS_WEIGHTS = adapter.OFFICIAL_CHECKPOINTS


def is_randomly_initialised(model: str, pretrained: bool) -> bool:
    """Return whether `model` starts from random weights: it is a YAML file, or `pretrained` is false."""
    return not pretrained or Path(model).suffix.lower() in (".yaml", ".yml")


def build_detector(model: str, names: list[str], pretrained: bool) -> Detector:
    """Build a detector to train.

    Args:
        model: A weights file, an architecture file, or the name of an official, built-in or zoo model.
        names: The class names. Pretrained class outputs are transferred by name.
        pretrained: Whether to load pretrained weights.

    Returns:
        The detector, on the CPU.

    Raises:
        YolonsaError: If `model` is unknown or its weights are unavailable. There is no fallback to random weights.
    """
    if zoo.is_zoo_model(model):
        return zoo.build_model(model, names, pretrained)
    path, is_random = Path(model).expanduser(), is_randomly_initialised(model, pretrained)
    if path.is_file() and path.suffix.lower() == ".pt":
        return _build_from_weights(path, names, pretrained)
    if not path.is_file() and model.removesuffix(".yaml") in list_builtin_configs("model"):
        architecture = read_yaml(list_builtin_configs("model")[path.stem])
        network = _build_network(architecture, names, model)
        if not is_random:
            _load_backbone(network.model[0].m, architecture["backbone_weights"])
        return YoloDetector(network, names, untrained_neck=True)
    official_name = f"{model.removesuffix('.pt')}.pt"
    if official_name in ULTRALYTICS_WEIGHTS and not is_random:
        return _build_from_weights(_download_official_weights(official_name), names, pretrained)
    if official_name in ULTRALYTICS_WEIGHTS or is_randomly_initialised(model, True):
        try:
            architecture = adapter.load_architecture(
                adapter.get_architecture_name(official_name) if official_name in ULTRALYTICS_WEIGHTS else str(path)
            )
        except FileNotFoundError as error:
            architecture_names = set(map(adapter.get_architecture_name, ULTRALYTICS_WEIGHTS))
            raise build_unknown_name_error("model", model, architecture_names) from error
        except ValueError as error:
            raise _create_architecture_error(model, error) from error
        return YoloDetector(_build_network(architecture, names, model), names, untrained_neck=True)
    if official_name in adapter.OFFICIAL_ASSETS:
        raise _create_unsupported_error(official_name)
    if len(path.parts) > 1:
        raise _create_missing_file_error(path)
    raise build_unknown_name_error("model", model, [*ULTRALYTICS_WEIGHTS, *list_builtin_configs("model"), *zoo.NAMES])


def load_detector(path: Path) -> tuple[Detector, int]:
    """Load a trained detector.

    Args:
        path: A .pt file that yolonsa or Ultralytics saved.

    Returns:
        The detector, on the CPU in eval mode, and its trained `imgsz`.

    Raises:
        YolonsaError: If the file is missing, corrupt, unsafe, of a newer format, or not a detection model.
    """
    checkpoint = _read_checkpoint(path)
    if "architecture" in checkpoint:
        detector: Detector = zoo.restore_model(checkpoint)
        imgsz = checkpoint["imgsz"]
    else:
        network = _prepare_stored_network(checkpoint, path)
        detector = YoloDetector(network, list(network.names.values()))
        imgsz = (checkpoint.get("train_args") or {}).get("imgsz", 640)
    detector.thresholds = checkpoint.get("thresholds", {})
    detector.thresholds_origin = checkpoint.get("thresholds_origin", "")
    detector.intensity_ranges = checkpoint.get("intensity_ranges", {})
    detector.tile, detector.source_tile = checkpoint.get("tile"), checkpoint.get("source_tile")
    return detector.eval(), imgsz if isinstance(imgsz, int) else max(imgsz)


def load_initial_detector(model: str, pretrained: bool) -> tuple[Detector, int] | None:
    """Load the unmodified detector that a run starts from, with its stored class names.

    Args:
        model: The value of `model=`. An official checkpoint is downloaded if it is not in the cache.
        pretrained: The value of `pretrained=`.

    Returns:
        The detector, on the CPU in eval mode, and its trained `imgsz`. None if `model` has no trained detection head.
    """
    if is_randomly_initialised(model, pretrained):
        return None
    path = Path(model).expanduser()
    if model.lower() == "yolov4" or model.lower().endswith(darknet.SUFFIXES):
        stored = darknet.load_stored_detector(darknet.find_published_weights() if model.lower() == "yolov4" else path)
        return None if stored is None else (stored.eval(), darknet.TRAINED_IMGSZ)
    if path.is_file() and path.suffix.lower() == ".pt":
        return load_detector(path)
    official_name = f"{model.removesuffix('.pt')}.pt"
    return load_detector(_download_official_weights(official_name)) if official_name in ULTRALYTICS_WEIGHTS else None


def read_class_names(model: str) -> list[str] | None:
    """Return the class names of `model` if it is a local .pt file, else None."""
    path = Path(model).expanduser()
    return load_detector(path)[0].names if path.is_file() and path.suffix.lower() == ".pt" else None


def _build_from_weights(path: Path, names: list[str], pretrained: bool) -> Detector:
    checkpoint = _read_checkpoint(path)
    if "architecture" in checkpoint:
        return (
            zoo.restore_model(checkpoint, names)
            if pretrained
            else zoo.build_model(checkpoint["architecture"], names, False)
        )
    stored = _prepare_stored_network(checkpoint, path)
    network = _build_network(stored.yaml, names, str(path))
    if pretrained:
        if stored.is_fused():
            raise YolonsaError(f"{path} is fused for inference and cannot be trained. Use the training checkpoint.")
        transfer_weights(stored, network)
    return YoloDetector(network, names, untrained_neck=not pretrained)


def _build_network(architecture: dict[str, Any], names: list[str], source_name: str) -> DetectionModel:
    try:
        network = adapter.build_network(architecture, names)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise _create_architecture_error(source_name, error) from error
    initialise_dfl_bias(_validate_network(network, source_name).model[-1])
    return network


def _create_architecture_error(source_name: str, error: Exception) -> YolonsaError:
    return YolonsaError(f"{source_name} is not a valid YOLO architecture ({format_error(error)}).")


def _prepare_stored_network(checkpoint: dict[str, Any], path: Path) -> DetectionModel:
    network = _validate_network(adapter.get_stored_network(checkpoint), str(path)).float()
    convert_to_rgb_input(network, str(path))
    convert_to_training_eps(network)
    return network


def _validate_network(network: Any, source_name: str) -> DetectionModel:
    if not adapter.is_detection_network(network):
        raise _create_unsupported_error(source_name)
    return network


def _create_missing_file_error(path: Path) -> YolonsaError:
    return YolonsaError(f"There is no weights file at {path}. A run saves its weights as weights/best.pt.")


def _create_unsupported_error(model: str) -> YolonsaError:
    return YolonsaError(f"{model} is not a YOLO detection model. Use one such as yolo11n.pt.")


def _load_backbone(backbone: nn.Sequential, repository: str) -> None:
    load_timm_backbone(backbone, repository)
    norms = [layer for layer in backbone.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.eps = 1e-5
    # Ultralytics passes inputs in [0, 1], so ImageNet's normalisation is folded into the first layer.
    weight = next(backbone.parameters()).data
    weight /= torch.tensor(IMAGENET_STD)[:, None, None]
    norms[0].get_buffer("running_mean").add_((weight * torch.tensor(IMAGENET_MEAN)[:, None, None]).sum((1, 2, 3)))
    convert_to_training_eps(backbone)


def _download_official_weights(name: str) -> Path:
    path = get_cache_directory("weights") / name
    try:
        return adapter.download_checkpoint(path)
    except (OSError, MemoryError) as error:  # Ultralytics reports a full disk as MemoryError
        raise YolonsaError(
            f"Cannot download the pretrained weights {name} ({format_error(error)}). Put the file at {path}, "
            "use model=yolo-mnv3s, or set pretrained=False for random initialisation."
        ) from error


def _read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise _create_missing_file_error(path)
    try:
        checkpoint = adapter.read_checkpoint(path, BACKBONE_LAYERS)
    except Exception as error:  # unpickling a corrupt file can raise anything
        raise YolonsaError(
            f"{path} is refused: it is corrupt, or contains objects that could run code when loaded. "
            "Use a .pt file that Ultralytics or yolonsa saved."
        ) from error
    if checkpoint.get("yolonsa_format", FORMAT) > FORMAT:
        raise YolonsaError(f"{path} was saved by a newer yolonsa. Upgrade to open it.")
    return checkpoint
