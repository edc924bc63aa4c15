"""Load `model=` for inference: the PyTorch weights of any detector, or an ONNX or OpenVINO export."""

from ast import literal_eval
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchvision.ops import box_convert

from yolonsa.config import WeightsConfig
from yolonsa.detectors.loading import load_detector
from yolonsa.detectors.ultralytics_adapter import read_export_metadata
from yolonsa.detectors.yolo.transfer import LUMA_WEIGHTS
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.inference.predictor import InferenceBackend, create_torch_backend
from yolonsa.errors import YolonsaError

EXPORT_FORMAT_VERSION = 1
METADATA_KEYS = (
    "args",
    "batch",
    "channels",
    "end2end",
    "imgsz",
    "intensity_ranges",
    "long_side",
    "names",
    "source_tile",
    "stride",
    "thresholds",
    "tile",
    "yolonsa_format",
)

ForwardFunction = Callable[[Tensor], Tensor]


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise YolonsaError(f"{module} is not installed. Run: pip install 'yolonsa[{extra}]'") from error


def resolve_model_path(model: str) -> Path:
    """Return the path of `model=`. An OpenVINO XML file resolves to its directory.

    Raises:
        YolonsaError: If it is a TorchScript file, which is never opened.
    """
    path = Path(model).expanduser()
    if path.suffix.lower() == ".torchscript":
        raise YolonsaError(
            f"model={model}: TorchScript is not supported. Pass the .pt file, or export that file with format=onnx."
        )
    return path.parent if path.suffix.lower() == ".xml" else path


def is_export(path: Path) -> bool:
    """Return whether `path` is an ONNX file or an OpenVINO directory."""
    return path.suffix.lower() == ".onnx" or any(path.glob("*.xml"))


def load_backend(config: WeightsConfig) -> InferenceBackend:
    """Load `config.model`: weights onto `config.device`, an export onto the CPU."""
    path, device = resolve_model_path(config.model), select_device(config.device)
    if is_export(path):
        backend = load_export_backend(path, config.imgsz).override_tile(config.tile)
        validate_backend_keys(config, backend)
        return backend
    detector, trained_imgsz = load_detector(path)
    return create_torch_backend(detector.to(device), config.imgsz or trained_imgsz).override_tile(config.tile)


def validate_backend_keys(config: WeightsConfig, backend: InferenceBackend) -> None:
    """Raise `YolonsaError` if `config` sets `iou` for an export that outputs final detections."""
    if backend.embedded_conf and "iou" in config.model_fields_set:
        raise YolonsaError(f"iou= has no effect on {config.model}, which outputs final detections. Remove it.")


def load_export_metadata(path: Path) -> dict[str, Any]:
    """Return the `METADATA_KEYS` that the export at `path` embeds, or an empty dictionary for any other file."""
    metadata = read_export_metadata(path)
    # ONNX stores every value as a string.
    values = {key: literal_eval(str(metadata[key])) for key in METADATA_KEYS if key in metadata}
    return values | ({"thresholds_origin": metadata["thresholds_origin"]} if "thresholds_origin" in metadata else {})


def convert_to_candidates(detections: Tensor, class_count: int) -> Tensor:
    """Convert (B, N, 6) rows of left, top, right, bottom, score and class to (B, 4 + `class_count`, N) candidates."""
    scores = one_hot(detections[..., 5].round().long(), class_count) * detections[..., 4:5]
    return torch.cat([box_convert(detections[..., :4], "xyxy", "cxcywh"), scores], 2).mT


def load_export_backend(path: Path, imgsz: int | None = None) -> InferenceBackend:
    """Load an export from yolonsa or from Ultralytics.

    Args:
        path: An ONNX file or an OpenVINO directory.
        imgsz: The long side to which images are resized. The default is the size of the export.

    Returns:
        A backend that runs on the CPU.
    """
    if not path.exists():
        raise YolonsaError(f"There is no exported model at {path}. Create one with yolonsa export.")
    metadata = load_export_metadata(path)
    if not metadata.keys() >= {"names", "imgsz", "stride"}:
        raise YolonsaError(f"{path} is damaged, or its metadata lacks names, imgsz or stride. Run yolonsa export.")
    if (version := metadata.get("yolonsa_format", EXPORT_FORMAT_VERSION)) > EXPORT_FORMAT_VERSION:
        raise YolonsaError(f"{path} has format {version}, expected {EXPORT_FORMAT_VERSION}. Upgrade yolonsa.")
    names, (height, width) = list(metadata["names"].values()), metadata["imgsz"]
    arguments, batch_size, embedded_conf = metadata.get("args", {}), metadata.get("batch", 1), None
    is_dynamic = arguments.get("dynamic", False)
    if metadata.get("end2end") or arguments.get("nms"):
        conf = arguments.get("conf") or 0.0
        embedded_conf = conf if isinstance(conf, list) else [conf] * len(names)
    # Ultralytics unrolls its embedded NMS for one batch size.
    takes_any_batch = is_dynamic and ("yolonsa_format" in metadata or not arguments.get("nms"))
    imgsz = imgsz or metadata.get("long_side", max(height, width))
    if not is_dynamic and imgsz > max(height, width):
        raise YolonsaError(
            f"{path} accepts images up to imgsz={max(height, width)}, got imgsz={imgsz}. Export it with dynamic=True."
        )
    forward = load_forward_function(path)

    def compute_candidates(images: Tensor) -> Tensor:
        if metadata.get("channels") == 1:
            images = (images * torch.tensor(LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
        if takes_any_batch:
            output = forward(images.contiguous())
        else:
            padded = pad(images, (0, 0) * 3 + (0, -len(images) % batch_size)) if len(images) % batch_size else images
            output = torch.cat([forward(chunk.contiguous()) for chunk in padded.split(batch_size)])[: len(images)]
        if embedded_conf and output.shape[2:] == (6,):
            return convert_to_candidates(output, len(names))
        if output.ndim != 3 or output.shape[1] != 4 + len(names):
            raise YolonsaError(
                f"{path} has output shape {tuple(output.shape)}, expected (batch, {4 + len(names)}, candidates). "
                "Export it with yolonsa export."
            )
        return output

    fixed_shape = None if is_dynamic else (height, width)
    ranges = metadata.get("intensity_ranges", {})
    return InferenceBackend(
        names,
        imgsz,
        compute_candidates,
        metadata["stride"],
        fixed_shape,
        intensity_ranges=ranges,
        thresholds=metadata.get("thresholds", {}),
        thresholds_origin=metadata.get("thresholds_origin", ""),
        embedded_conf=embedded_conf,
        tile=metadata.get("tile"),
        source_tile=metadata.get("source_tile"),
    )


def load_forward_function(path: Path) -> ForwardFunction:
    """Return a function from the input to the first output of an ONNX file or an OpenVINO directory."""
    return _load_openvino(path) if path.is_dir() else _load_onnx(path)


def _load_onnx(path: Path) -> ForwardFunction:
    onnxruntime = import_optional("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spinning would slow the image decoders
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: images.numpy()})[0])


def _load_openvino(path: Path) -> ForwardFunction:
    # OpenVINO defaults to bfloat16 where the CPU supports it, which rounds coordinates over 256 to two pixels.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    core = import_optional("openvino", "openvino").Core()
    core.set_property({"ENABLE_MMAP": False})  # Windows cannot move a mapped file out of the staging directory
    model = core.compile_model(next(path.glob("*.xml")), "CPU", options)
    return lambda images: torch.from_numpy(model(images.numpy())[0])
