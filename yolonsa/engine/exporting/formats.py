"""The table of export formats. To add one, write its module and add an entry to `FORMATS`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from yolonsa.config import ExportConfig
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.ultralytics_adapter import list_export_formats
from yolonsa.engine.exporting.darknet import export_darknet
from yolonsa.engine.exporting.onnx import convert_onnx_to_fp16, quantise_onnx, write_onnx, write_onnx_metadata
from yolonsa.engine.exporting.openvino import (
    convert_openvino_to_fp16,
    quantise_openvino,
    write_openvino,
    write_openvino_metadata,
)
from yolonsa.engine.exporting.options import ExportOptions
from yolonsa.engine.exporting.ultralytics_formats import export_with_ultralytics
from yolonsa.errors import YolonsaError, build_unknown_name_error


@dataclass(frozen=True)
class GraphFormat:
    """A traced format that has an inference backend, so that its exports are verified, evaluated and timed.

    Attributes:
        suffix: Appended to the stem of the output file or directory.
        write: Takes the model, a tracing input, the metadata and the output path.
        quantise: Takes the path of a float export, calibration batches and the INT8 output path.
        convert_to_fp16: Takes the path of a float export and the FP16 output path.
        write_metadata: Takes the path of an export and its new metadata.
    """

    suffix: str
    write: Callable[[nn.Module, Tensor, dict[str, Any], Path], None]
    quantise: Callable[[Path, Iterable[Tensor], Path], None]
    convert_to_fp16: Callable[[Path, Path], None]
    write_metadata: Callable[[Path, dict[str, Any]], None]


@dataclass(frozen=True)
class ExternalFormat:
    """A format that only another program runs.

    Attributes:
        write: Takes the config, the detector, the options and the output path without suffix, in an empty directory.
            Returns the output paths, the main one first, and the error against PyTorch or None if it is unverified.
    """

    write: Callable[[ExportConfig, Detector, ExportOptions, Path], tuple[list[Path], float | None]]


FORMATS: dict[str, GraphFormat | ExternalFormat] = {
    "onnx": GraphFormat(".onnx", write_onnx, quantise_onnx, convert_onnx_to_fp16, write_onnx_metadata),
    "openvino": GraphFormat(
        "_openvino_model", write_openvino, quantise_openvino, convert_openvino_to_fp16, write_openvino_metadata
    ),
    "darknet": ExternalFormat(export_darknet),
}
GRAPH_FORMAT_NAMES = " or ".join(f"format={name}" for name, entry in FORMATS.items() if isinstance(entry, GraphFormat))


def get_export_format(name: str) -> GraphFormat | ExternalFormat:
    """Return the entry of `FORMATS` for `format=name`, or else the pass-through to the Ultralytics exporter."""
    formats = dict.fromkeys(list_export_formats(), ExternalFormat(export_with_ultralytics)) | FORMATS
    if name.lower() == "torchscript":
        raise YolonsaError(f"format={name} is not supported: PyTorch has withdrawn TorchScript. Use format=onnx.")
    if name.lower() not in formats:
        raise build_unknown_name_error("format", name, formats.keys() - {"torchscript"})
    return formats[name.lower()]
