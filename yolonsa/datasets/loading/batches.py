"""Batches as a pure function of the seed and the step index, so that resume is exact."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import PAD_VALUE
from yolonsa.datasets.io.alpha import flatten_alpha, is_transparent
from yolonsa.datasets.io.images import read_image_size
from yolonsa.datasets.io.tiles import get_file_path, split_tile_path
from yolonsa.datasets.loading.compositing import Compositor
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.lighting import LightingTransfer
from yolonsa.datasets.loading.weighting import WeightedResampler
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

_MAX_CONSECUTIVE_DAMAGED_COUNT = 20  # so many mean a lost directory or disk
TILE_SHUFFLE_WINDOW = 2048  # tiles; the image cache holds one window of each stream


@dataclass(frozen=True)
class Batch:
    """The images and labels of one step.

    Attributes:
        images: (B, H, W, 3) uint8, each image at the top left and padded with PAD_VALUE.
        sizes: (B, 2) width and height of each image without padding.
        boxes: Padded boxes in pixels, with each image as one tile.
    """

    images: Tensor
    sizes: Tensor
    boxes: Boxes

    def to(self, device: torch.device) -> Batch:
        """Return a copy on `device`, transferred asynchronously."""
        images, sizes = (part.to(device, non_blocking=True) for part in (self.images, self.sizes))
        return Batch(images, sizes, self.boxes.to(device))


def compute_typical_shape(sizes: Sequence[tuple[int, int]], imgsz: int) -> list[float]:
    """Return the 90th percentiles of height and width, after scaling each long side to `imgsz`."""
    return np.quantile(np.multiply(sizes, imgsz) / np.max(sizes, 1, keepdims=True), 0.9, axis=0).tolist()


def compute_batch_shape(streams: Sequence[Sequence[Record]], imgsz: int, stride: int) -> tuple[int, int]:
    """Return a (height, width) in multiples of `stride` that minimises padding for the images of `streams`."""
    sizes = []
    for record in (record for stream in streams for record in sample_evenly(stream, 100)):
        with suppress(YolonsaError):  # reported when the image is loaded
            sizes.append(read_image_size(record.image))
    has_tiles = any(split_tile_path(record.image)[1] for stream in streams for record in stream)
    height, width = compute_typical_shape(sizes if sizes and not has_tiles else [(imgsz, imgsz)], imgsz)
    return max(2, int(height / stride + 0.75)) * stride, max(2, int(width / stride + 0.75)) * stride


def pad_boxes(records: Sequence[Record], sizes: NDArray[np.float32]) -> Boxes:
    """Return the boxes of B records in pixels, padded to one length, for (B, 2) image widths and heights `sizes`."""
    width = max(1, *(len(record.classes) for record in records))
    xyxy = np.zeros((len(records), width, 4), np.float32)
    classes = np.full((len(records), width), PADDING)
    scores = np.ones(classes.shape, np.float32)
    for row, record in enumerate(records):
        xyxy[row, : len(record.classes)] = record.boxes
        classes[row, : len(record.classes)] = record.classes
        if record.scores is not None:
            scores[row, : len(record.classes)] = record.scores
    xyxy *= np.tile(sizes, 2)[:, None]
    boxes = Boxes(torch.from_numpy(xyxy), torch.from_numpy(classes), torch.from_numpy(scores))
    if (annotated := stack_annotated_masks(records)) is None:
        return boxes
    return replace(
        boxes, tiles=torch.from_numpy(np.pad(sizes, [(0, 0), (2, 0)]))[:, None], annotated=annotated[:, None]
    )


def stack_annotated_masks(records: Sequence[Record]) -> Tensor | None:
    """Return the (B, C) `annotated` masks of B records, or None if every record annotates every class."""
    example = next((record.annotated for record in records if record.annotated is not None), None)
    if example is None:
        return None
    return torch.from_numpy(
        np.stack([np.ones_like(example) if record.annotated is None else record.annotated for record in records])
    )


def sample_indices(
    stream: str, length: int, seed: int, start: int, count: int, group_sizes: tuple[int, ...] = ()
) -> list[int]:
    """Return a slice of a stream's infinite order, which is one permutation per epoch.

    Args:
        stream: Name of the stream; seeds the permutations together with `seed`.
        length: Number of records in the stream.
        seed: The run's seed.
        start: First position in the order.
        count: Number of indices.
        group_sizes: The lengths of the runs of records that share a file, if they are tiles. The files are then
            shuffled, and their tiles within each `TILE_SHUFFLE_WINDOW`, so that an epoch decodes each file once.
    """
    return [
        int(_create_permutation(stream, length, seed, position // length, group_sizes)[position % length])
        for position in range(start, start + count)
    ]


@lru_cache(maxsize=16)
def _create_permutation(
    stream: str, length: int, seed: int, epoch: int, group_sizes: tuple[int, ...]
) -> NDArray[np.int64]:
    rng = np.random.default_rng([seed, zlib.crc32(stream.encode()), epoch])
    if not group_sizes:
        return rng.permutation(length)
    order = np.repeat(rng.permutation(len(group_sizes)), group_sizes).argsort(kind="stable")
    return order[np.argsort(np.arange(length) // TILE_SHUFFLE_WINDOW + rng.random(length))]


@dataclass(frozen=True)
class BatchLoader:
    """Builds the batch of any step from named streams of records."""

    streams: dict[str, list[Record]]
    stream_batch_sizes: dict[str, int]  # images of each stream in one rank's batch
    imgsz: int
    batch_shape: tuple[int, int]
    cache: ImageCache
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    pin_memory: bool = False
    lighting: LightingTransfer | None = None
    relight_probability: float = 0.0  # probability of applying `lighting` to a source image
    worker_count: int | None = None  # prefetching threads; None for one per core, at most 8
    compositor: Compositor = field(default_factory=Compositor)  # for source images with a transparent background

    @cached_property
    def _group_sizes(self) -> dict[str, tuple[int, ...]]:
        """The argument of `sample_indices` for each stream."""
        sizes = {
            name: tuple(len(list(group)) for _, group in groupby(get_file_path(record.image) for record in records))
            for name, records in self.streams.items()
            if any(split_tile_path(record.image)[1] for record in records)
        }
        return {name: sizes.get(name, ()) for name in self.streams}

    @cached_property
    def _tile_paths_by_file(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for record in self.list_sampled_records():
            file, tile = split_tile_path(record.image)
            if tile:
                paths[file].append(record.image)
        return paths

    def list_sampled_records(self) -> list[Record]:
        """Return the records that `get_batch` may read."""
        return [record for name in self.stream_batch_sizes for record in self.streams[name]] + [*self.compositor.photos]

    def get_batch(self, step: int) -> Batch:
        """Return this rank's batch for `step`. A damaged image is replaced by the next one of its stream."""
        batch_index = step * self.world_size + self.rank
        samples = [
            (name, self._read_sample(name, index))
            for name, count in self.stream_batch_sizes.items()
            for index in self._sample_indices(name, batch_index * count, count)
        ]
        batch = self._collate(
            [
                self._composite(*sample, [batch_index, row]) if name == "source" else sample
                for row, (name, sample) in enumerate(samples)
            ]
        )
        rng = np.random.default_rng([self.seed, batch_index])
        is_opaque_source = [name == "source" and not is_transparent(image) for name, (_, image) in samples]
        for is_relit, buffer, (width, height) in zip(
            is_opaque_source, batch.images.numpy(), batch.sizes.int(), strict=True
        ):
            if self.lighting and is_relit and rng.random() < self.relight_probability:
                buffer[:height, :width] = self.lighting.apply(buffer[:height, :width], rng)
        return batch

    def load_records(self, records: Sequence[Record]) -> Batch:
        """Return a batch of exactly `records`, without lighting transfer. A damaged image is blank and has no boxes."""
        samples = []
        for record in records:
            if (image := self._read_image(record.image)) is None:
                record = Record.create_unlabelled(record.image)
                image = np.full((*self.batch_shape, 3), PAD_VALUE, np.uint8)
            samples.append((record, image))
        return self._collate(samples)

    @cached_property
    def _resamplers(self) -> dict[str, WeightedResampler | None]:
        return {name: WeightedResampler.create(records) for name, records in self.streams.items()}

    def _sample_indices(self, stream: str, start: int, count: int) -> list[int]:
        indices = sample_indices(stream, len(self.streams[stream]), self.seed, start, count, self._group_sizes[stream])
        return resampler.resample(indices, start) if (resampler := self._resamplers[stream]) else indices

    def _composite(
        self, record: Record, image: NDArray[np.uint8], position: list[int]
    ) -> tuple[Record, NDArray[np.uint8]]:
        if not is_transparent(image):
            return record, image
        rng = np.random.default_rng([self.seed, zlib.crc32(b"compositing"), *position])
        return self.compositor.composite(record, image, self._read_image, self.relight_probability, rng)

    def _read_sample(self, stream: str, index: int) -> tuple[Record, NDArray[np.uint8]]:
        records = self.streams[stream]
        damaged_files: set[str] = set()
        for offset in range(len(records)):
            record = records[(index + offset) % len(records)]
            if (file := get_file_path(record.image)) in damaged_files:
                continue
            if (image := self._read_image(record.image)) is not None:
                return record, image
            damaged_files.add(file)
            if len(damaged_files) == _MAX_CONSECUTIVE_DAMAGED_COUNT:
                break
        raise YolonsaError(
            f"{len(damaged_files)} consecutive {stream} images became unreadable, starting at "
            f"{get_file_path(records[index].image)}. Restore them, and resume the run."
        )

    def _read_image(self, path: str) -> NDArray[np.uint8] | None:
        sibling_paths = self._tile_paths_by_file.get(get_file_path(path), ())
        return self.cache.read(path, self.imgsz, self.batch_shape, sibling_paths)

    def _collate(self, samples: list[tuple[Record, NDArray[np.uint8]]]) -> Batch:
        records = [record for record, _ in samples]
        images = torch.empty((len(records), *self.batch_shape, 3), dtype=torch.uint8, pin_memory=self.pin_memory)
        sizes = np.empty((len(records), 2), np.float32)
        for buffer, size, (_, image) in zip(images.numpy(), sizes, samples, strict=True):
            height, width = image.shape[:2]
            buffer[:height, :width] = flatten_alpha(image)
            buffer[height:], buffer[:height, width:] = PAD_VALUE, PAD_VALUE
            size[:] = width, height
        return Batch(images, torch.from_numpy(sizes), pad_boxes(records, sizes))

    def iterate_batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield the batches of steps `start` to `stop - 1`, prefetched in threads."""
        if self.worker_count == 0:
            yield from map(self.get_batch, range(start, stop))
            return
        worker_count = self.worker_count or min(8, os.cpu_count() or 1)
        with ThreadPoolExecutor(worker_count) as executor:
            yield from executor.map(self.get_batch, range(start, stop), buffersize=worker_count)
