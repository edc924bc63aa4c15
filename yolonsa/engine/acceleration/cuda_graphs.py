"""CUDA graph capture. A small network's step has about a thousand kernels, and launch overhead dominates it."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn

from yolonsa.detectors.protocol import Detector, Outputs


class _TensorOutputAdapter(nn.Module):
    """Wraps a detector so that it returns only tensors, as graph capture requires."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        self.size = (0, 0)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.detector(images)
        self.size = outputs.size
        return outputs.tensors


def capture_cuda_graph(detector: Detector) -> Callable[[Tensor], Outputs]:
    """Wrap a detector in a function that captures a CUDA graph at its first call, and then replays it.

    Args:
        detector: A detector on a GPU. The backward pass is captured too if gradients are enabled at the first call.

    Returns:
        A function of images (N, 3, H, W). Every call must have the same shape, and overwrites the previous outputs.
    """
    module, replay = _TensorOutputAdapter(detector), None

    def run_detector(images: Tensor) -> Outputs:
        nonlocal replay
        if replay is None:
            buffers = list(detector.buffers())
            initial_values = [buffer.clone() for buffer in buffers]
            gc.collect()  # freeing an older graph during capture would invalidate the capture
            capture_graph = _capture_training if torch.is_grad_enabled() else _capture_inference
            replay = capture_graph(module, images.clone())
            for buffer, value in zip(buffers, initial_values, strict=True):
                buffer.copy_(value)  # undo the warmup passes' updates of the running statistics
        return Outputs(replay(images), module.size)

    return run_detector


def _capture_training(module: nn.Module, images: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
    # PyTorch captures on a side stream, and would warn that gradients accumulate on a different stream.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    return torch.cuda.make_graphed_callables(module, (images,), allow_unused_input=True)  # type: ignore[return-value]


def _capture_inference(module: nn.Module, images: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
    module(images)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(images)

    def replay(batch: Tensor) -> dict[str, Tensor]:
        images.copy_(batch)
        graph.replay()
        return outputs

    return replay
