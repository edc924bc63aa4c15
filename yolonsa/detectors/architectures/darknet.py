"""Darknet files for YOLOv4. A .weights file is a header, then each convolution's float32 values in layer order."""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from yolonsa.detectors.architectures.yolov4 import YoloV4
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.ultralytics_adapter import read_coco_names
from yolonsa.errors import YolonsaError
from yolonsa.files import write_atomically, write_text

PUBLISHED_FILE_NAMES = ("yolov4.weights", "yolov4.conv.137")
SUFFIXES = (".weights", ".137")
TRAINED_IMGSZ = 608  # of the standard yolov4.cfg; a .weights file stores no image size
HEADLESS_LAYER_COUNT = 137  # the layers before the first head, which yolov4.conv.137 stores
HEADER = struct.Struct("<3iq")  # major, minor, revision, images seen; before version 0.2 the last is 4 bytes


def find_published_weights() -> Path:
    """Return the first of `PUBLISHED_FILE_NAMES` in the working directory, or raise `YolonsaError`."""
    for path in map(Path, PUBLISHED_FILE_NAMES):
        if path.is_file():
            return path
    raise YolonsaError(
        f"yolov4 starts from Darknet's {' or '.join(PUBLISHED_FILE_NAMES)}, and neither is in {Path.cwd()}. "
        "Set model=PATH, or set pretrained=False for random initialisation."
    )


def read_darknet(path: Path, names: list[str]) -> YoloV4:
    """Build a YOLOv4 that is initialised from a Darknet file.

    Args:
        path: A .weights or .conv.137 file.
        names: The class names. The file's class rows are transferred by name.

    Returns:
        The detector, on the CPU.
    """
    detector = YoloV4("yolov4", names, pretrained=False)
    if (stored := _read_weights(path, detector)) is not None:
        detector.transfer_weights_from(stored)
    return detector


def load_stored_detector(path: Path) -> YoloV4 | None:
    """Load a Darknet file with its stored classes.

    Args:
        path: A .weights or .conv.137 file.

    Returns:
        The stored detector, or None for a .conv.137 file, which has no head.
    """
    return _read_weights(path, YoloV4("yolov4", ["object"], pretrained=False))


def write_darknet(detector: Detector, weights_path: Path, imgsz: int) -> None:
    """Write Darknet weights, and the .cfg and .names files that Darknet and OpenCV need to read them.

    Args:
        detector: A YOLOv4.
        weights_path: The .weights file. The other two files get the same stem.
        imgsz: The input size in the .cfg file, rounded up to a multiple of the stride.

    Raises:
        YolonsaError: If `detector` is not a YOLOv4.
    """
    if not isinstance(detector, YoloV4):
        raise YolonsaError("format=darknet is only for yolov4 models. Try format=onnx.")
    side = -(-imgsz // detector.stride) * detector.stride
    net = {"batch": 1, "subdivisions": 1, "width": side, "height": side, "channels": 3}
    lines = []
    for layer_type, options in [("net", net), *detector.sections]:
        settings = [f"{key}={','.join(map(str, np.atleast_1d(value)))}" for key, value in options.items()]
        lines += [f"[{layer_type}]", *settings, ""]
    write_text(weights_path.with_suffix(".cfg"), "\n".join(lines))
    write_text(weights_path.with_suffix(".names"), "".join(f"{name}\n" for name in detector.names))
    with write_atomically(weights_path) as temporary_path, temporary_path.open("wb") as file:
        file.write(HEADER.pack(0, 2, 5, 0))
        for tensor in _list_tensors(detector.layers):
            file.write(tensor.float().cpu().numpy().astype("<f4").tobytes())


def _read_weights(path: Path, template: YoloV4) -> YoloV4 | None:
    """Return the detector of a .weights file. A .conv.137 file is loaded into `template`, and gives None."""
    if not path.is_file():
        raise YolonsaError(f"There is no Darknet weights file at {path}. Check the path in model=.")
    with path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    header_size = HEADER.size if (major, minor) >= (0, 2) else HEADER.size - 4
    size, class_count = path.stat().st_size - header_size, len(template.names)
    if size == _count_bytes(template.layers[:HEADLESS_LAYER_COUNT]):
        _load_layers(template.layers[:HEADLESS_LAYER_COUNT], path, header_size)
        return None
    bytes_per_class = _count_bytes(template.class_rows()) // (5 + class_count)
    extra_class_count, remainder = divmod(size - _count_bytes(template.layers), bytes_per_class)
    if remainder or class_count + extra_class_count < 1:
        raise YolonsaError(
            f"{path} is truncated or is not YOLOv4: its {size + header_size:,} bytes match neither yolov4.conv.137 nor "
            "yolov4.cfg with any number of classes. Copy the file again; tiny and CSP variants are not supported."
        )
    stored = YoloV4("yolov4", _read_class_names(path, class_count + extra_class_count), pretrained=False)
    _load_layers(stored.layers, path, header_size)
    return stored


def _list_tensors(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Return the tensors of `layers` in file order, sharing their storage."""
    order = ("bias", "weight", "1.bias", "1.weight", "1.running_mean", "1.running_var", "0.weight")
    return [state[name] for state in (layer.state_dict() for layer in layers) for name in order if name in state]


def _count_bytes(layers: Iterable[nn.Module]) -> int:
    return 4 * sum(tensor.numel() for tensor in _list_tensors(layers))


def _load_layers(layers: Iterable[nn.Module], path: Path, header_size: int) -> None:
    file_values, tensors = torch.from_numpy(np.fromfile(path, "<f4", offset=header_size)), _list_tensors(layers)
    if not file_values.isfinite().all():
        raise YolonsaError(f"{path} contains non-finite values. Copy it again, or use an earlier checkpoint.")
    for tensor, values in zip(tensors, file_values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view(tensor.shape))


def _read_class_names(path: Path, class_count: int) -> list[str]:
    """Read the .names file next to `path`. Without one, 80 classes are assumed to be COCO's."""
    names_path = path.with_suffix(".names")
    if names_path.is_file():
        names = [line for line in names_path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]
        if len(names) != class_count:
            raise YolonsaError(
                f"{path} has {class_count} classes and {names_path} lists {len(names)}. Use the matching file."
            )
        return names
    coco_names = read_coco_names()
    if class_count != len(coco_names):
        raise YolonsaError(f"{path} does not name its {class_count} classes. List them, one per line, in {names_path}.")
    return coco_names
