"""The ONNX format."""

import json
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolonsa.engine.exporting.quantisation import list_decoding_nodes, quantise_graph
from yolonsa.engine.exporting.wrapper import INPUT_NAME, OUTPUT_NAME
from yolonsa.engine.inference.backends import import_optional

OPSET_VERSION = 17


def trace_to_onnx(model: nn.Module, images: Tensor, arguments: dict[str, Any]) -> bytes:
    """Trace `model` on `images` with the `dynamic`, `opset` and `nms` of `arguments`. Return the serialised graph."""
    import_optional("onnx", "onnx")
    buffer = BytesIO()
    output_axes = {0: "batch"} if "nms" in arguments else {0: "batch", 2: "candidates"}
    dynamic_axes = {INPUT_NAME: {0: "batch", 2: "height", 3: "width"}, OUTPUT_NAME: output_axes}
    torch.onnx.export(
        model,
        (images,),
        buffer,  # type: ignore[arg-type]
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        opset_version=arguments.get("opset", OPSET_VERSION),
        dynamic_axes=dynamic_axes if arguments["dynamic"] else None,
        dynamo=False,
    )
    return buffer.getvalue()


def write_onnx(model: nn.Module, images: Tensor, metadata: dict[str, Any], path: Path) -> None:
    """Trace `model` on `images`, simplify the graph, and write it with `metadata` to the file `path`."""
    onnx = import_optional("onnx", "onnx")
    import_optional("onnxruntime", "onnx")
    onnxslim = import_optional("onnxslim", "onnx")
    _save_graph(onnxslim.slim(onnx.load_from_string(trace_to_onnx(model, images, metadata["args"]))), metadata, path)


def write_onnx_metadata(path: Path, metadata: dict[str, Any]) -> None:
    """Replace the metadata of the export at `path`."""
    _save_graph(import_optional("onnx", "onnx").load(path), metadata, path)


def quantise_onnx(float_path: Path, calibration_images: Iterable[Tensor], path: Path) -> None:
    """Write an INT8 version of the export at `float_path` to the file `path`."""
    onnx = import_optional("onnx", "onnx")
    graph = onnx.load(float_path)
    onnx.save(quantise_graph(graph, calibration_images, _list_decoding_nodes(graph)), path)


def convert_onnx_to_fp16(float_path: Path, path: Path) -> None:
    """Write an FP16 version of the export at `float_path` to `path`. The input, output and decoding stay in FP32."""
    onnx = import_optional("onnx", "onnx")
    graph = onnx.load(float_path)
    graph = import_optional("onnxruntime.transformers.float16", "onnx").convert_float_to_float16(
        graph, keep_io_types=True, node_block_list=_list_decoding_nodes(graph)
    )
    # The converter casts to FP16 and back between FP32 nodes, which rounds coordinates over 1,024 to whole pixels.
    casts = [node for node in graph.graph.node if node.op_type == "Cast"]
    fp32_names = {node.output[0]: node.input[0] for node in casts if node.name.endswith("_cast_to_fp16_node")}
    for node in casts:
        if node.attribute[0].i == onnx.TensorProto.FLOAT:
            node.input[0] = fp32_names.get(node.input[0], node.input[0])
    onnx.save(import_optional("onnxslim", "onnx").slim(graph), path)  # sorts the nodes, and removes the unused casts


def _list_decoding_nodes(graph: Any) -> list[str]:
    nodes = graph.graph.node
    producers = {output: node.name for node in nodes for output in node.output}
    node_inputs = {node.name: [producers[name] for name in node.input if name in producers] for node in nodes}
    return list_decoding_nodes(node_inputs, [node.name for node in nodes if node.op_type == "Conv"])


def _save_graph(graph: Any, metadata: dict[str, Any], path: Path) -> None:
    onnx, properties = import_optional("onnx", "onnx"), {key: str(value) for key, value in metadata.items()}
    if "thresholds" in metadata:  # JSON, for programs in other languages. It is also a Python literal.
        properties["thresholds"] = json.dumps(metadata["thresholds"], ensure_ascii=False)
    onnx.helper.set_model_props(graph, properties)
    onnx.save(graph, path)
