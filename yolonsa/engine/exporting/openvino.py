"""The OpenVINO format: a directory with model.xml, model.bin and metadata.yaml."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from yolonsa.engine.exporting.onnx import trace_to_onnx
from yolonsa.engine.exporting.quantisation import list_decoding_nodes, quantise_graph
from yolonsa.engine.inference.backends import import_optional


def write_openvino(model: nn.Module, images: Tensor, metadata: dict[str, Any], path: Path) -> None:
    """Trace `model` on `images`, and write it with `metadata` to the new directory `path`."""
    core = import_optional("openvino", "openvino").Core()
    graph = core.read_model(trace_to_onnx(model, images, metadata["args"]))
    _save_graph(graph, yaml.safe_dump(metadata, sort_keys=False), path)


def quantise_openvino(float_path: Path, calibration_images: Iterable[Tensor], path: Path) -> None:
    """Write an INT8 version of the export at `float_path` to the new directory `path`."""
    graph = import_optional("openvino", "openvino").Core().read_model(float_path / "model.xml")
    nodes = graph.get_ops()
    node_inputs = {
        node.friendly_name: [value.get_node().friendly_name for value in node.input_values()] for node in nodes
    }
    convolutions = [node.friendly_name for node in nodes if node.get_type_name().endswith("Convolution")]
    graph = quantise_graph(graph, calibration_images, list_decoding_nodes(node_inputs, convolutions))
    _save_graph(graph, (float_path / "metadata.yaml").read_text(), path)


def convert_openvino_to_fp16(float_path: Path, path: Path) -> None:
    """Write the export at `float_path` with FP16 weights to the new directory `path`."""
    graph = import_optional("openvino", "openvino").Core().read_model(float_path / "model.xml")
    _save_graph(graph, (float_path / "metadata.yaml").read_text(), path, fp16=True)


def write_openvino_metadata(path: Path, metadata: dict[str, Any]) -> None:
    """Replace the metadata of the export at `path`."""
    (path / "metadata.yaml").write_text(yaml.safe_dump(metadata, sort_keys=False))


def _save_graph(graph: Any, metadata_yaml: str, path: Path, fp16: bool = False) -> None:
    path.mkdir()
    import_optional("openvino", "openvino").save_model(graph, path / "model.xml", compress_to_fp16=fp16)
    (path / "metadata.yaml").write_text(metadata_yaml)
