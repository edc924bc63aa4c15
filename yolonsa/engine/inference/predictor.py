"""The inference loop: decode images on threads, batch them by shape in bounded memory, and apply NMS."""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from yolonsa.boxes import OBJECT_SCORE, apply_nms, compute_detection_limit
from yolonsa.config import Metric, TileSize
from yolonsa.constants import PAD_VALUE
from yolonsa.datasets.io.bit_depth import IntensityRanges
from yolonsa.datasets.io.damage import report_damaged_image
from yolonsa.datasets.io.images import extract_tile, read_image, resize_image, verify_image
from yolonsa.datasets.io.tiles import compute_tile_grid, get_file_path, requires_tiling, split_tile_path
from yolonsa.datasets.loading.batches import stack_annotated_masks
from yolonsa.datasets.records import Record
from yolonsa.detectors.protocol import Detector, Maps
from yolonsa.engine.acceleration.conv_bn_fusion import fuse_conv_bn
from yolonsa.engine.acceleration.devices import autocast
from yolonsa.engine.inference.tiling import merge_tile_detections
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation

MAX_PENDING_BYTES = 128 * 2**20  # the limit on frames that are buffered in incomplete batches
LARGE_IMAGE_BUFFER_SIZE = 2  # full-resolution images that are decoded ahead for tiling

Image = NDArray[np.uint8]


@dataclass(frozen=True)
class _DetectorRunner:
    """The `candidates` function of PyTorch weights. With `min_conf`, it calls `Detector.predict_candidates`."""

    model: Detector
    amp: bool
    on_maps: Callable[[Maps], None] | None

    def __call__(self, images: Tensor, min_conf: float | None = None) -> Tensor:
        with torch.inference_mode(), autocast(images.device, self.amp):
            if min_conf is not None and not self.on_maps:
                return self.model.predict_candidates(images, min_conf)
            outputs = self.model(images)
            if self.on_maps:
                self.on_maps(self.model.maps(outputs))
            return self.model.candidates(outputs)


@dataclass(frozen=True)
class InferenceBackend:
    """A model prepared for inference, from PyTorch weights or from an export.

    Attributes:
        names: The class names.
        imgsz: The long side to which images are resized.
        candidates: Maps (B, 3, H, W) RGB images in [0, 1] to (B, 4 + classes, N), as `Detector.candidates` does.
        stride: The input height and width are multiples of it.
        fixed_shape: The input height and width of a static export. Larger images are downscaled to fit.
        device: The device of the input.
        intensity_ranges: The scale of the 16-bit images that the model was trained on.
        thresholds: The suggested `conf` by class name, if the model stores any.
        thresholds_origin: The images and the model on which they were selected.
        embedded_conf: The threshold of each class in an export that outputs final detections, which need no NMS.
        tile: The side in pixels of the tiles that a larger image is divided into, or None. Each is resized to `imgsz`.
        source_tile: The value of `tile` for the source domain.
    """

    names: list[str]
    imgsz: int
    candidates: Callable[[Tensor], Tensor]
    stride: int = 32
    fixed_shape: tuple[int, int] | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    intensity_ranges: IntensityRanges = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    thresholds_origin: str = ""
    embedded_conf: list[float] | None = None
    tile: int | None = None
    source_tile: int | None = None

    def predict_candidates(self, images: Tensor, min_conf: float) -> Tensor:
        """Return `candidates(images)`, in which those that score at most `min_conf` may have any box."""
        function = self.candidates
        return function(images, min_conf) if isinstance(function, _DetectorRunner) else function(images)

    def override_tile(self, tile: TileSize) -> InferenceBackend:
        """Return the backend with the value of `tile=` for both domains. "auto" keeps the model's."""
        return self if tile == "auto" else replace(self, tile=tile or None, source_tile=tile or None)

    def select_domain(self, domain: str | None) -> InferenceBackend:
        """Return the backend with the tiles of `domain`, which is "source" or "target"."""
        return replace(self, tile=self.source_tile) if domain == "source" else self


@dataclass(frozen=True)
class Frame:
    """One image or video frame.

    Attributes:
        index: The position in its source.
        image: (H, W, 3) RGB, resized to the backend's `imgsz`.
        original: The full-resolution image, if the caller needs it. A frame without one is not tiled.
        pass_count: The number of model inputs that its detections come from: its tiles and the whole image.
    """

    index: int
    image: Image
    original: Image | None = None
    pass_count: int = 1

    @property
    def byte_count(self) -> int:
        """The memory that both images occupy."""
        return self.image.nbytes + (0 if self.original is None else self.original.nbytes)


def create_torch_backend(
    detector: Detector, imgsz: int, amp: bool = True, on_maps: Callable[[Maps], None] | None = None
) -> InferenceBackend:
    """Create a backend from a fused copy of `detector`, on the same device.

    Args:
        detector: The model, which is not modified.
        imgsz: The long side to which images are resized.
        amp: Whether to use mixed precision where the device supports it.
        on_maps: Called with the feature maps of each batch.

    Returns:
        A backend that accepts any input shape.
    """
    model = fuse_conv_bn(detector).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    device = next(model.parameters()).device
    runner = _DetectorRunner(model, amp, on_maps)
    ranges = detector.intensity_ranges
    backend = InferenceBackend(detector.names, imgsz, runner, detector.stride, None, device, ranges)
    backend = replace(backend, tile=detector.tile, source_tile=detector.source_tile)
    return replace(backend, thresholds=detector.thresholds, thresholds_origin=detector.thresholds_origin)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int = 16, thread_count: int | None = None
) -> Generator[Result]:
    """Run `Executor.map`, `buffer_size` items ahead, on a thread pool that lives as long as the iterator."""
    with ThreadPoolExecutor(thread_count or min(buffer_size, os.cpu_count() or 1)) as executor:
        yield from executor.map(function, items, buffersize=buffer_size)


def read_frames(paths: list[str], imgsz: int, tile: int | None = None) -> Iterator[Frame]:
    """Yield the images at `paths` in order. Report and skip the unreadable ones.

    Args:
        paths: Files, or tiles from `create_tile_path`. Consecutive tiles of one file share its decoding.
        imgsz: The long side to which images are resized.
        tile: A file that requires tiles of this size keeps its original.
    """
    is_tile = [split_tile_path(path)[1] is not None for path in paths]

    def read_file(indices: list[int]) -> list[Frame]:
        file = get_file_path(paths[indices[0]])
        try:
            size = verify_image(file)
            if is_tile[indices[0]]:
                pixels = read_image(file)
                return [Frame(index, extract_tile(pixels, paths[index], imgsz)) for index in indices]
            if requires_tiling(size, tile):
                return [create_frame_with_original(indices[0], read_image(file), imgsz)]
            return [Frame(indices[0], read_image(file, imgsz))]
        except YolonsaError as error:
            report_damaged_image(file, error)
            return []

    groups = groupby(range(len(paths)), lambda index: get_file_path(paths[index]) if is_tile[index] else index)
    buffer_size = LARGE_IMAGE_BUFFER_SIZE if tile or any(is_tile) else 16
    return chain.from_iterable(map_in_threads(read_file, (list(indices) for _, indices in groups), buffer_size))


def create_frame_with_original(index: int, original: Image, imgsz: int) -> Frame:
    """Return a frame that holds `original` and a copy of it with a long side of `imgsz`."""
    return Frame(index, scale_image(original, imgsz / max(original.shape[:2])), original)


def scale_image(image: Image, scale: float) -> Image:
    """Resize an (H, W, 3) image by the factor `scale`, to at least one pixel a side."""
    return resize_image(image, *(max(1, round(side * scale)) for side in image.shape[1::-1]))


def batch_frames(
    backend: InferenceBackend, frames: Iterable[Frame], batch_size: int
) -> Iterator[tuple[list[Frame], Tensor]]:
    """Group frames by padded shape. Frames of the same shape keep their order.

    Args:
        backend: Determines the padded shape and the device.
        frames: The frames, consumed lazily.
        batch_size: The maximum number of frames in a batch.

    Yields:
        The frames of a batch, and their padded (B, 3, H, W) images in [0, 1].
    """
    pending_frames: dict[tuple[int, ...], list[Frame]] = defaultdict(list)
    pending_bytes = 0
    for frame in frames:
        if backend.fixed_shape and (scale := min(np.divide(backend.fixed_shape, frame.image.shape[:2]))) < 1:
            frame = replace(frame, image=scale_image(frame.image, scale))
        shape = backend.fixed_shape or tuple(side + -side % backend.stride for side in frame.image.shape[:2])
        pending_frames[shape].append(frame)
        pending_bytes += frame.byte_count
        if len(pending_frames[shape]) == batch_size or pending_bytes > MAX_PENDING_BYTES:
            shape = max(pending_frames, key=lambda key: len(pending_frames[key]))
            group = pending_frames.pop(shape)
            pending_bytes -= sum(member.byte_count for member in group)
            yield group, _collate_frames(group, shape, backend.device)
    for shape, group in pending_frames.items():
        yield group, _collate_frames(group, shape, backend.device)


def _collate_frames(frames: list[Frame], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Pad each image at the right and bottom to `shape`, as in training. The result is channels-last."""
    batch = np.full((len(frames), *shape, 3), PAD_VALUE, np.uint8)
    for padded_image, frame in zip(batch, frames, strict=True):
        padded_image[: frame.image.shape[0], : frame.image.shape[1]] = frame.image
    return torch.from_numpy(batch).to(device).permute(0, 3, 1, 2).float().div_(255)


def detect_objects(
    backend: InferenceBackend,
    frames: Iterable[Frame],
    batch_size: int = 16,
    conf: float = 0.001,
    iou: float = 0.6,
    max_det: int | None = None,
    records: list[Record] | None = None,
) -> Iterator[tuple[Frame, Detections]]:
    """Run the model and NMS on each frame, and also on its tiles if it is larger than `backend.tile`.

    Args:
        backend: The model.
        frames: The frames, consumed lazily.
        batch_size: The maximum number of frames in a forward pass.
        conf: The score that a detection must exceed.
        iou: The IoU threshold of NMS.
        max_det: The maximum number of detections in a frame. The default of `apply_nms` applies to each tile.
        records: The record of each `Frame.index`. The classes that it does not annotate are not detected.

    Yields:
        Each frame, in the order of `batch_frames`, with its detections by descending score, clipped to the image.
    """
    detect = partial(
        _detect_whole_frames, backend, batch_size=batch_size, conf=conf, iou=iou, max_det=max_det, records=records
    )

    # A CPU gains nothing from more inputs than threads, and their feature maps would exceed its cache.
    tile_batch_size = min(batch_size, torch.get_num_threads()) if backend.device.type == "cpu" else batch_size

    def is_tiled(frame: Frame) -> bool:
        return frame.original is not None and requires_tiling(frame.original.shape[:2], backend.tile)

    for are_tiled, group in groupby(frames, is_tiled):
        if not are_tiled:
            yield from detect(group)
            continue
        for frame in group:
            assert frame.original is not None and backend.tile
            input_shape = backend.fixed_shape or (1, 1)  # tiles take the aspect ratio of a static export
            tile_size = tuple(backend.tile * side // max(input_shape) for side in input_shape)
            corners, scale = compute_tile_grid(frame.original.shape[:2], tile_size), backend.imgsz / backend.tile
            tiles = (
                Frame(frame.index, scale_image(frame.original[top:bottom, left:right], scale))
                for left, top, right, bottom in corners
            )
            tile_detections = [detections for _, detections in detect(tiles, batch_size=tile_batch_size, max_det=None)]
            merged = merge_tile_detections(next(detect([frame]))[1], tile_detections, corners)
            count = max_det or len(merged.scores)
            yield (
                replace(frame, pass_count=len(corners) + 1),
                merged.filter_by_mask(np.arange(len(merged.scores)) < count),
            )


def _detect_whole_frames(
    backend: InferenceBackend,
    frames: Iterable[Frame],
    batch_size: int,
    conf: float,
    iou: float,
    max_det: int | None,
    records: list[Record] | None,
) -> Iterator[tuple[Frame, Detections]]:
    for group, images in batch_frames(backend, frames, batch_size):
        candidates = backend.predict_candidates(images, conf)
        if records and (annotated := stack_annotated_masks([records[frame.index] for frame in group])) is not None:
            candidates = candidates * pad(annotated, (4, 0), value=True).to(candidates.device)[..., None]
        batch_boxes = apply_nms(candidates, conf, 1 if backend.embedded_conf else iou, max_det).to("cpu")
        arrays = (batch_boxes.xyxy.numpy(), batch_boxes.classes.numpy(), batch_boxes.scores.numpy())
        for frame, xyxy, classes, scores in zip(group, *arrays, strict=True):
            boxes = (xyxy / np.tile(np.array(frame.image.shape[1::-1], np.float32), 2)).clip(0, 1)
            is_valid = (boxes[:, 2:] > boxes[:, :2]).all(1) & (classes >= 0)
            yield frame, Detections(boxes, classes.astype(np.int16), scores).filter_by_mask(is_valid)


def evaluate_backend(
    backend: InferenceBackend,
    records: list[Record],
    metric: Metric = "coco",
    batch_size: int = 16,
    iou: float = 0.6,
    max_det: int | None = None,
) -> Evaluation:
    """Run `detect_objects` on labelled images.

    Args:
        backend: The model.
        records: The images and their ground truth.
        metric: The definition of average precision.
        batch_size: The maximum number of images in a forward pass.
        iou: The IoU threshold of NMS.
        max_det: The maximum number of detections in an image. By default it follows the most crowded of `records`.

    Returns:
        The detections beside the ground truth, in the order of `records`, without the unreadable images.
    """
    frames = read_frames([record.image for record in records], backend.imgsz, backend.tile)
    if not backend.tile:  # else the default applies to each tile, so that the limit grows with the area
        max_det = max_det or compute_detection_limit(max(map(_count_objects, records), default=0))
    results = detect_objects(backend, frames, batch_size, iou=iou, max_det=max_det, records=records)
    detections_by_index = {frame.index: detections for frame, detections in results}
    if records and not detections_by_index:
        raise YolonsaError(f"None of {len(records):,} images is readable, such as {records[0].image}. Restore them.")
    indices = sorted(detections_by_index)
    records, ordered_detections = (
        [records[index] for index in indices],
        [*map(detections_by_index.__getitem__, indices)],
    )
    return Evaluation(backend.names, records, ordered_detections, metric)


def _count_objects(record: Record) -> int:
    return int(np.count_nonzero(record.classes >= 0 if record.scores is None else record.scores > OBJECT_SCORE))


def evaluate_detector(
    detector: Detector,
    records: list[Record],
    imgsz: int,
    metric: Metric = "coco",
    amp: bool = True,
    max_det: int | None = None,
    domain: str = "target",
) -> Evaluation:
    """Run `evaluate_backend` on `detector`, without changing its weights, its mode or any random state."""
    backend = create_torch_backend(detector, imgsz, amp).select_domain(domain)
    return evaluate_backend(backend, records, metric, max_det=max_det)
