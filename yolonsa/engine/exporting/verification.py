"""Compare the output and the latency of an export with PyTorch's."""

import math
from statistics import median
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from yolonsa.engine.inference.predictor import InferenceBackend

TOLERANCE = 1e-3  # in a score, or in a coordinate divided by the image's long side
FP16_TOLERANCE = 2e-2


def create_probe_images(batch_size: int, height: int, width: int) -> Tensor:
    """Return (B, 3, H, W) seeded colour patches at three scales, which activate a detector more than pixel noise."""
    generator, images = torch.Generator().manual_seed(0), torch.zeros(())
    for grid_size, weight in ((4, 0.5), (11, 0.35), (64, 0.15)):
        patches = torch.rand(batch_size, 3, grid_size, grid_size, generator=generator)
        images = images + interpolate(patches, (height, width)) * weight
    return images


def create_probe_candidates(class_count: int, size: int) -> Tensor:
    """Return (2, 4 + `class_count`, 200) seeded candidates with distinct scores, which overlap in a `size` square."""
    generator, shape = torch.Generator().manual_seed(0), (2, class_count, 200)
    boxes = (0.3 + 0.4 * torch.rand(2, 4, shape[2], generator=generator)) * size
    scores = torch.randperm(math.prod(shape), generator=generator).view(shape) + 0.5
    return torch.cat([boxes, scores / math.prod(shape)], 1)


def verify_outputs(
    reference: InferenceBackend, exported: InferenceBackend, probes: list[Tensor], tolerance: float = TOLERANCE
) -> float:
    """Check that two backends return the same candidates.

    Args:
        reference: The PyTorch model.
        exported: The export.
        probes: (B, 3, H, W) inputs.
        tolerance: The maximum error.

    Returns:
        The maximum error over `probes`.

    Raises:
        ValueError: If an error exceeds `tolerance` or is NaN.
    """
    errors = [
        _compute_error(reference.candidates(probe), exported.candidates(probe), max(probe.shape[2:]), tolerance)
        for probe in probes
    ]
    return validate_errors(errors, tolerance)


def validate_errors(errors: list[float], tolerance: float = TOLERANCE) -> float:
    """Return the maximum of `errors`, or raise `ValueError` if one exceeds `tolerance` or is NaN."""
    for error in errors:
        if not error <= tolerance:
            raise ValueError(f"its output differs from PyTorch's by {error:.2g} (tolerance {tolerance})")
    return max(errors)


def _compute_error(expected: Tensor, actual: Tensor, long_side: int, tolerance: float) -> float:
    """Return the maximum difference between two (B, 4 + classes, N) sets of candidates.

    A detector with an internal top-k or NMS may order its candidates, and break near-ties, differently in another
    runtime. If the elementwise comparison fails, each of the top 300 candidates is compared with its nearest
    neighbour, and the 98th percentile is returned.
    """
    if expected.shape != actual.shape:
        return float("inf")
    scale = torch.ones(expected.shape[1]).index_fill_(0, torch.arange(4), long_side)
    expected, actual = expected.mT / scale, actual.mT / scale
    if (elementwise_error := float((expected - actual).abs().max())) <= tolerance or not actual.isfinite().all():
        return elementwise_error
    top_indices = expected[..., 4:].amax(2).topk(min(300, expected.shape[1])).indices
    distances = torch.cdist(expected.take_along_dim(top_indices[..., None], 1), actual, p=float("inf")).amin(2)
    return float(distances.quantile(0.98, dim=1, interpolation="lower").max())


def measure_latency(backends: dict[str, InferenceBackend], images: Tensor) -> dict[str, float]:
    """Return the median milliseconds per image of each backend on `images`, measured for about one second.

    The calls are interleaved, so that background load affects all backends equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in backends}
    for iteration in range(20):
        for name, backend in backends.items():
            start_time = perf_counter()
            backend.candidates(images)
            durations[name].append(perf_counter() - start_time)
        if iteration >= 2 and sum(map(sum, durations.values())) > 1:
            break
    return {name: 1000 * median(seconds) / len(images) for name, seconds in durations.items()}
