"""The batch size that fills a fraction of a GPU's memory, for `batch=-1`."""

import gc
import math
from collections.abc import Callable

import torch

from yolonsa.engine.training.trainer import StageTrainer, measure_step_seconds

PROBE_BATCH_SIZES = (4, 8)
MAX_BATCH_SIZE = 128  # larger batches leave an epoch too few steps


def measure_peak_bytes(create_trainer: Callable[[], StageTrainer], device: torch.device) -> int:
    """Return the most memory that PyTorch reserves on the CUDA `device` during a new trainer's first steps."""
    gc.collect()  # an earlier trainer is in reference cycles
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    measure_step_seconds(create_trainer(), 0)
    return torch.cuda.max_memory_reserved(device)


def select_batch_size(measure_bytes: Callable[[int], int], budget_bytes: float, image_count: int) -> int:
    """Extrapolate the memory of two small batches to the largest multiple of 4 within `budget_bytes`.

    Args:
        measure_bytes: Returns the peak memory of a step with the given batch size.
        budget_bytes: The memory that a step may use.
        image_count: The images that one device has in an epoch, which limit the result.
    """
    (small, large), (small_bytes, large_bytes) = PROBE_BATCH_SIZES, map(measure_bytes, PROBE_BATCH_SIZES)
    image_bytes = max(1, large_bytes - small_bytes) / (large - small)
    size = min(small + (budget_bytes - small_bytes) / image_bytes, image_count, MAX_BATCH_SIZE)
    return small * max(1, math.floor(size / small))
