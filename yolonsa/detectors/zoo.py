"""The registry of detectors that are not Ultralytics models."""

from pathlib import Path
from typing import Any

from yolonsa.detectors.architectures import darknet, faster_rcnn, fcos
from yolonsa.detectors.architectures.deformable_detr import DeformableDetr
from yolonsa.detectors.architectures.yolov4 import YoloV4
from yolonsa.detectors.named import FORMAT, NamedDetector
from yolonsa.errors import YolonsaError, build_unknown_name_error

NAMES: dict[str, type[NamedDetector]] = {
    **dict.fromkeys(faster_rcnn.CONFIGS, faster_rcnn.FasterRcnn),
    **dict.fromkeys(fcos.BACKBONES, fcos.Fcos),
    "deformable-detr-r50": DeformableDetr,
    "yolov4": YoloV4,
}


def is_zoo_model(model: str) -> bool:
    """Return whether `model` is a key of `NAMES` or the path of Darknet weights."""
    return model.lower() in NAMES or model.lower().endswith(darknet.SUFFIXES)


def build_model(model: str, names: list[str], pretrained: bool) -> NamedDetector:
    """Build a registered detector.

    Args:
        model: A key of `NAMES` in any letter case, or the path of Darknet weights.
        names: The class names.
        pretrained: Whether to load pretrained weights.

    Returns:
        The detector, on the CPU.
    """
    is_file = model.lower().endswith(darknet.SUFFIXES)
    architecture = "yolov4" if is_file else model.lower()
    if architecture not in NAMES:
        raise build_unknown_name_error("model", model, NAMES)
    if architecture == "yolov4" and pretrained:
        return darknet.read_darknet(Path(model).expanduser() if is_file else darknet.find_published_weights(), names)
    return NAMES[architecture](architecture, names, pretrained)


def restore_model(checkpoint: dict[str, Any], names: list[str] | None = None) -> NamedDetector:
    """Rebuild a detector from a file that `NamedDetector.save` wrote.

    Args:
        checkpoint: The content of the file.
        names: Other class names, to which the stored class rows are transferred by name. None keeps the stored ones.

    Returns:
        The detector, on the CPU.

    Raises:
        YolonsaError: If the format version or the tensors do not match.
    """
    if checkpoint.get("format") != FORMAT:
        raise YolonsaError(f"These weights have format {checkpoint.get('format')}, not {FORMAT}. Upgrade yolonsa.")
    stored = build_model(checkpoint["architecture"], checkpoint["names"], pretrained=False)
    stored.object_count = checkpoint.get("object_count", 0)
    try:
        stored.load_state_dict(checkpoint["state"])
    except RuntimeError as error:
        raise YolonsaError(
            f"These weights do not match {stored.architecture}. Use a file that yolonsa wrote."
        ) from error
    if names is None or names == stored.names:
        return stored
    detector = build_model(stored.architecture, names, pretrained=False)
    detector.transfer_weights_from(stored)
    return detector
