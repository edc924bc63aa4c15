"""A size-limited disk cache of encoder features, shared between runs, and batches sampled from it."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from yolonsa.boxes import Boxes
from yolonsa.datasets.loading.batches import sample_indices
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION
from yolonsa.files import get_cache_directory, write_atomically

MAX_DEVICE_MEMORY_FRACTION = 0.5  # of the free memory
FILE_OVERHEAD_BYTES = 2**13
EVICTION_TARGET_FRACTION = 0.98  # below 1, or a full cache would scan its directory for every new file
STALE_PARTIAL_FILE_SECONDS = 600  # a running process writes a file in seconds


@dataclass(frozen=True)
class FeatureBatch:
    """(B, C, h, w) features, and the boxes of their images."""

    features: Tensor
    boxes: Boxes

    def to(self, device: torch.device) -> Self:
        """Return the batch on `device`, with float32 features."""
        return type(self)(self.features.to(device).float(), self.boxes.to(device))

    def __getitem__(self, index: int) -> Self:
        return type(self)(self.features[index : index + 1], self.boxes[index : index + 1])

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Copy `batches` into one, along the batch dimension."""
        return cls(
            torch.cat([batch.features for batch in batches]), Boxes.concatenate([batch.boxes for batch in batches])
        )


def move_features_to_device(chunks: list[FeatureBatch], device: torch.device) -> list[FeatureBatch]:
    """Return `chunks` with their features on `device`, if that is a CUDA GPU with enough free memory."""
    byte_count = sum(chunk.features.nbytes for chunk in chunks)
    if device.type != "cuda" or byte_count > MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return chunks
    return [FeatureBatch(chunk.features.to(device), chunk.boxes) for chunk in chunks]


class FeatureCache:
    """One file for each key. Beyond `capacity_gib`, the least recently used files are evicted.

    Another run may evict any file at any time, so a missing or unreadable file is a cache miss.
    """

    def __init__(self, capacity_gib: float) -> None:
        self.directory, self.capacity_bytes = get_cache_directory("features"), capacity_gib * 2**30
        self.used_bytes = math.inf  # forces a directory scan at the first write
        for modified_time, _, path in self._list_files(".*.partial"):
            if time.time() - modified_time > STALE_PARTIAL_FILE_SECONDS:
                _delete_file(path)

    def load_or_compute(
        self, key: object, compute: Callable[[], FeatureBatch], is_valid: Callable[[], bool] = lambda: True
    ) -> FeatureBatch:
        """Return the cached result of `compute`, memory-mapped from its file.

        Args:
            key: A JSON value that covers every input of `compute`. `ALGORITHM_VERSION` is added to it.
            compute: Called on a cache miss.
            is_valid: Called after `compute`. If it returns false, the result is not stored.
        """
        path = self.directory / f"{sha256(json.dumps([ALGORITHM_VERSION, key]).encode()).hexdigest()[:32]}.pt"
        if cached_batch := _load_batch(path):
            return cached_batch
        batch = compute()
        batch = FeatureBatch(batch.features.cpu(), batch.boxes.to("cpu"))
        if not is_valid():
            return batch
        self._reserve_bytes(batch.features.nbytes + FILE_OVERHEAD_BYTES)
        # Windows refuses to replace a file that another run has just written and mapped.
        with suppress(PermissionError), write_atomically(path) as partial_path, partial_path.open("wb") as file:
            torch.serialization.save([batch.features, *vars(batch.boxes).values()], file)
        return _load_batch(path) or batch

    def _list_files(self, pattern: str) -> list[tuple[float, int, Path]]:
        """Return the modification time, size and path of each matching file, oldest first."""
        files = []
        for path in self.directory.glob(pattern):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        return sorted(files)

    def _reserve_bytes(self, required_bytes: int) -> None:
        self.used_bytes += required_bytes
        if self.used_bytes <= self.capacity_bytes:
            return
        files = self._list_files("*.pt")
        self.used_bytes = sum(size for _, size, _ in files) + required_bytes
        for _, size, path in files:
            if self.used_bytes <= EVICTION_TARGET_FRACTION * self.capacity_bytes:
                break
            _delete_file(path)
            self.used_bytes -= size


def _load_batch(path: Path) -> FeatureBatch | None:
    """Map the file at `path` and mark it as recently used. Return None if it is missing or corrupt."""
    try:
        os.utime(path)  # Path.touch would recreate an evicted file, empty
        features, *box_tensors = torch.load(path, mmap=True, weights_only=True)
    except Exception:  # unpickling a corrupt file can raise anything
        return None
    return FeatureBatch(features, Boxes(*box_tensors))


def _delete_file(path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):  # Windows refuses to delete a mapped file
        path.unlink()


@dataclass(frozen=True)
class FeatureLoader:
    """Samples training batches from chunks of equal length."""

    chunks: list[FeatureBatch]
    stream_batch_sizes: dict[str, int]
    seed: int

    def iterate_batches(self, start: int, stop: int) -> Iterator[FeatureBatch]:
        """Yield the batch of each step in `range(start, stop)`. It depends only on `seed` and the step index."""
        chunk_size, batch_size = len(self.chunks[0].features), sum(self.stream_batch_sizes.values())
        sample_count = chunk_size * len(self.chunks)
        for step in range(start, stop):
            indices = sample_indices("features", sample_count, self.seed, step * batch_size, batch_size)
            yield FeatureBatch.concatenate([self.chunks[index // chunk_size][index % chunk_size] for index in indices])
