"""Post-training INT8 quantisation with NNCF.

ONNX Runtime's quantiser is not used: it has no bias correction, without which a MobileNet loses its accuracy.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

import torch
from torch import Tensor

from yolonsa.engine.exporting.wrapper import INPUT_NAME
from yolonsa.engine.inference.backends import import_optional
from yolonsa.engine.inference.predictor import InferenceBackend, batch_frames, read_frames


@dataclass(frozen=True)
class CalibrationDataset:
    """The images at `paths` as (`batch_size`, 3, H, W) inputs of `backend`, read from disk on each iteration."""

    backend: InferenceBackend
    paths: list[str]
    batch_size: int = 1

    def __len__(self) -> int:
        return math.ceil(len(self.paths) / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        frames = read_frames(self.paths, self.backend.imgsz)
        for _, images in batch_frames(self.backend, frames, self.batch_size):
            yield images[torch.arange(self.batch_size) % len(images)].contiguous()  # repeats fill a short batch


def list_decoding_nodes(node_inputs: dict[str, list[str]], convolutions: list[str]) -> list[str]:
    """List the nodes that are not upstream of a convolution.

    They decode the boxes, and stay in FP32: fewer bits cannot represent both pixel coordinates and probabilities.

    Args:
        node_inputs: For each node name, the names of the nodes that produce its inputs.
        convolutions: The names of the convolution nodes.

    Returns:
        The node names.
    """
    upstream_nodes, stack = set(), list(convolutions)
    while stack:
        if (node := stack.pop()) not in upstream_nodes:
            upstream_nodes.add(node)
            stack += node_inputs[node]
    return [node for node in node_inputs if node not in upstream_nodes]


def quantise_graph(graph: Any, calibration_images: Iterable[Tensor], float_nodes: list[str]) -> Any:
    """Quantise a model to INT8.

    Args:
        graph: An ONNX or OpenVINO model.
        calibration_images: (B, 3, H, W) inputs, iterated several times.
        float_nodes: The names of the nodes to exclude.

    Returns:
        The quantised model, of the same type as `graph`.
    """
    with redirect_stdout(StringIO()):  # NNCF has no option that disables its progress bars
        nncf = import_optional("nncf", "openvino")
        dataset = nncf.Dataset(calibration_images, lambda images: {INPUT_NAME: images.numpy()})
        scope = nncf.IgnoredScope(names=float_nodes, validate=False)
        return nncf.quantize(graph, dataset, preset=nncf.QuantizationPreset.MIXED, ignored_scope=scope)
