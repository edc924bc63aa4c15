"""`yolonsa predict`: detect objects in images and videos. Results stream to disk, so memory use is bounded."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np

from yolonsa.config import PredictConfig, PredictorConfig
from yolonsa.datasets.io.images import IMAGE_SUFFIXES, read_image_size
from yolonsa.datasets.video.decoding import VIDEO_SUFFIXES
from yolonsa.engine.inference.backends import load_backend
from yolonsa.engine.inference.class_filter import filter_classes, resolve_thresholds, validate_thresholds
from yolonsa.engine.inference.label_files import format_yolo_labels
from yolonsa.engine.inference.media_sources import MediaSource, open_media_source
from yolonsa.engine.inference.predictor import (
    LARGE_IMAGE_BUFFER_SIZE,
    Frame,
    Image,
    InferenceBackend,
    create_frame_with_original,
    detect_objects,
    map_in_threads,
)
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.matching import Detections
from yolonsa.reporting.drawing import draw_boxes
from yolonsa.reporting.progress import track_progress

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
DETECTIONS_FILE = "detections.jsonl"


@dataclass(frozen=True)
class Prediction:
    """The detections of one image or video frame, by descending score.

    `boxes` are left, top, right, bottom in pixels of the upright image. `frame` is None for an image.
    """

    file: str
    frame: int | None
    width: int
    height: int
    boxes: list[list[float]]
    names: list[str]
    scores: list[float]
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class PredictResult:
    """The result of `predict`. Iterating yields each `Prediction`, from the output directory if there is one.

    Attributes:
        folder: The output directory, or None if no file was written.
        images: The number of images and video frames.
        counts: The number of detections by class name.
        skipped: An error message for each file that could not be read.
        seconds: The duration, without loading the model.
    """

    folder: Path | None
    images: int
    counts: dict[str, int]
    skipped: list[str]
    seconds: float
    _predictions: list[Prediction] = field(default_factory=list, repr=False)

    def __iter__(self) -> Iterator[Prediction]:
        yield from self._predictions
        if self.folder:
            with (self.folder / DETECTIONS_FILE).open(encoding="utf-8") as file:
                yield from (Prediction(**json.loads(line)) for line in file)


def predict(config: PredictConfig) -> PredictResult:
    """Run `config.model` on `config.source`, and log a summary. Only in-memory images write no file by default."""
    source = open_media_source(config.source, MEDIA_SUFFIXES)
    has_files = len(source.memory_images) < len(source.files)
    if config.save is None:
        config = config.model_copy(update={"save": has_files})
    backend = load_backend(config)
    result = run_prediction(config, backend, source, writes_detections=has_files)
    if config.conf == "auto":
        logger.info("Thresholds from the %s.", backend.thresholds_origin)
    summary = ", ".join(f"{name} {total:,}" for name, total in result.counts.items())
    summary = summary or f"no detections with conf > {config.conf}"
    logger.info(f"{result.images:,} images, {result.images / result.seconds:.1f} images/s: {summary}")
    if result.folder:
        logger.info("Results: %s", result.folder)
    return result


def run_prediction(
    config: PredictorConfig, backend: InferenceBackend, source: MediaSource, writes_detections: bool = False
) -> PredictResult:
    """Detect objects in the images of `source`, in order, and then in its videos.

    Args:
        config: The settings. `save` or `save_txt` creates an output directory.
        backend: The loaded model.
        source: The input.
        writes_detections: Whether to create an output directory in any case.

    Returns:
        The result, which holds the predictions in memory if there is no output directory.
    """
    thresholds = resolve_thresholds(config.conf, backend.names, backend.thresholds)
    if "conf" in config.model_fields_set:
        validate_thresholds(thresholds, backend)
    if config.classes or len(set(thresholds)) > 1:
        backend = filter_classes(backend, thresholds, config.classes)
    writes_files = writes_detections or config.save or config.save_txt or config.model_fields_set & {"project", "name"}
    output_directory = source.create_output_directory(config, "predict") if writes_files else None
    job = _PredictionJob(config, backend, min(thresholds), source, output_directory)
    video_files = [file for file in source.files if file.lower().endswith(VIDEO_SUFFIXES)]
    image_files = [file for file in source.files if file.lower().endswith(IMAGE_SUFFIXES)]
    start_time, image_count, class_counts, predictions = perf_counter(), 0, Counter[str](), []
    with (
        (output_directory / DETECTIONS_FILE).open("w", encoding="utf-8") if output_directory else nullcontext() as file
    ):
        for prediction in chain(job.predict_images(image_files), *map(job.predict_video, video_files)):
            if file:
                file.write(json.dumps(vars(prediction)) + "\n")
            else:
                predictions.append(prediction)
            image_count += 1
            class_counts.update(prediction.names)
    if not image_count:
        if output_directory:
            (output_directory / DETECTIONS_FILE).unlink()
            output_directory.rmdir()
        raise YolonsaError(min(source.skipped))
    counts, seconds = dict(class_counts.most_common()), perf_counter() - start_time
    source.log_skipped_files()
    return PredictResult(output_directory, image_count, counts, source.skipped, seconds, predictions)


@dataclass(frozen=True)
class _PredictionJob:
    config: PredictorConfig
    backend: InferenceBackend
    min_conf: float
    source: MediaSource
    output_directory: Path | None

    def predict_images(self, files: list[str]) -> Iterator[Prediction]:
        """Yield the predictions in the order of `files`, although the batches group the images by shape."""
        pending_indices, completed = deque[int](), dict[int, Prediction]()

        def record_index(frame: Frame) -> Frame:
            pending_indices.append(frame.index)
            return frame

        def write_outputs(result: tuple[Frame, Detections]) -> tuple[int, Prediction]:
            frame, detections = result
            file = files[frame.index]
            if self.config.save and frame.original is not None:
                jpeg = cv2.imencode(".jpg", self._draw_bgr_image(frame.original, detections))[1]
                self._prepare_output_path(f"{self.source.stems[file]}.jpg").write_bytes(jpeg.tobytes())
            size = read_image_size(file) if frame.original is None else frame.original.shape[:2]
            return frame.index, self._record_prediction(file, None, size, detections)

        frames = map(record_index, self.source.iterate_frames(files, self.backend, bool(self.config.save)))
        buffer_size = LARGE_IMAGE_BUFFER_SIZE if self.backend.tile else 8
        results = map_in_threads(write_outputs, self._detect_objects(frames), buffer_size)
        for index, prediction in track_progress(results, "Images", len(files)) if len(files) > 1 else results:
            completed[index] = prediction
            while pending_indices and pending_indices[0] in completed:
                yield completed.pop(pending_indices.popleft())

    def predict_video(self, file: str) -> Iterator[Prediction]:
        capture, writer, frame_count = cv2.VideoCapture(file), cv2.VideoWriter(), 0
        stride, decoded_count = self.config.vid_stride, 0
        fps, expected_count = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)

        def read_frame(index: int) -> Frame | None:
            nonlocal decoded_count
            while decoded_count <= index:
                if not capture.grab():
                    return None
                decoded_count += 1
            success, image = capture.retrieve()
            if not success:
                return None
            return create_frame_with_original(index, cv2.cvtColor(image, cv2.COLOR_BGR2RGB), self.backend.imgsz)

        def write_outputs(result: tuple[Frame, Detections]) -> Prediction:
            frame, detections = result
            assert frame.original is not None
            height, width = frame.original.shape[:2]
            if self.config.save:
                if not writer.isOpened():
                    path, codec = (
                        self._prepare_output_path(f"{self.source.stems[file]}.mp4"),
                        cv2.VideoWriter.fourcc(*"mp4v"),
                    )
                    if not writer.open(str(path), codec, round((fps or 30) / stride, 2) or 0.01, (width, height)):
                        raise YolonsaError(f"Cannot write the video {path}. Check the disk, or set save=False.")
                writer.write(self._draw_bgr_image(frame.original, detections))
            return self._record_prediction(file, frame.index, (height, width), detections)

        # One reader thread and one writer thread, because frames are decoded and encoded sequentially.
        frames = filter(None, takewhile(bool, map_in_threads(read_frame, count(0, stride), 8, thread_count=1)))
        predictions = map_in_threads(write_outputs, self._detect_objects(frames), buffer_size=8, thread_count=1)
        try:
            for prediction in track_progress(predictions, "Video", math.ceil(expected_count / stride)):
                frame_count += 1
                yield prediction
        finally:
            predictions.close()  # joins the writer thread before its encoder is released
            writer.release()
        if not frame_count:
            self.source.skipped.append(f"{file} is not a readable video. Replace or remove it.")
        elif decoded_count < 0.9 * expected_count:  # the container's frame count is an estimate
            self.source.skipped.append(
                f"{file} is truncated: decoded {decoded_count:,} of {expected_count:,.0f} frames. Copy it again."
            )

    def _detect_objects(self, frames: Iterator[Frame]) -> Iterator[tuple[Frame, Detections]]:
        config = self.config
        return detect_objects(self.backend, frames, config.batch, self.min_conf, config.iou, config.max_det)

    def _draw_bgr_image(self, rgb_image: Image, detections: Detections) -> Image:
        xyxy = detections.boxes * np.tile(rgb_image.shape[1::-1], 2)
        annotated = draw_boxes(rgb_image, xyxy, detections.classes, self.backend.names, detections.scores)
        return cv2.cvtColor(annotated, cv2.COLOR_RGB2BGR, annotated)

    def _prepare_output_path(self, relative_path: str) -> Path:
        assert self.output_directory
        path = self.output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _record_prediction(
        self, file: str, frame_index: int | None, size: tuple[int, ...], detections: Detections
    ) -> Prediction:
        """Write the label file if `save_txt` is set, and return the detections in pixels."""
        if self.config.save_txt:
            stem = self.source.stems[file]
            label_file = f"{stem}.txt" if frame_index is None else f"{stem}.mp4/{frame_index:06}.txt"
            self._prepare_output_path(f"labels/{label_file}").write_text(format_yolo_labels(detections), "ascii")
        height, width = size
        boxes = (detections.boxes * [width, height, width, height]).round(2).tolist()
        names = [self.backend.names[index] for index in detections.classes]
        scores = detections.scores.astype(float).round(4).tolist()
        return Prediction(file, frame_index, width, height, boxes, names, scores)
