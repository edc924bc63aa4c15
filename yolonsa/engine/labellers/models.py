"""Trained models that label images as they are: the initial model, the detector in training, and `labeller=`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, override

import numpy as np
import torch
from PIL import Image

from yolonsa.boxes import MIN_SCORE
from yolonsa.datasets.records import Record
from yolonsa.detectors.hub import format_error
from yolonsa.detectors.loading import load_initial_detector
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.inference.predictor import Frame, create_torch_backend, detect_objects, read_frames
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import TrainerOptions
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.matching import Detections

NMS_IOU = 0.5
TRANSFORMERS_IMGSZ = 1024  # the model's processor resizes again, to its trained size


class LabellingModel(ABC):
    """A frozen detector with class names of its own.

    Attributes:
        names: The model's class names.
        imgsz: The long side at which it labels images.
        distributed: The processes among which `predict_records` divides the images. All must then call it.
    """

    names: list[str]
    imgsz: int
    distributed = DistributedContext()

    def predict_records(self, records: list[Record], scale: float = 1.0) -> list[Record]:
        """Return the images of `records` with the model's scored boxes, predicted at `scale` times `imgsz`."""
        return self.distributed.map_shards(partial(self._predict_shard, round(scale * self.imgsz)), records)

    def _predict_shard(self, imgsz: int, records: Sequence[Record]) -> list[Record]:
        frames = read_frames([record.image for record in records], imgsz)
        predictions = [Record.create_without_predictions(record.image) for record in records]  # if unreadable
        for frame, boxes in self.detect_frames(frames):
            predictions[frame.index] = Record(
                records[frame.index].image, boxes.boxes, boxes.classes, False, boxes.scores
            )
        return predictions

    @abstractmethod
    def detect_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Detections]]:
        """Yield each frame, in any order, with its detections above `MIN_SCORE`."""


@dataclass
class DetectorModel(LabellingModel):
    """Any detector behind the detector protocol. It is not modified."""

    detector: Detector
    imgsz: int
    options: TrainerOptions
    distributed: DistributedContext = field(default_factory=DistributedContext)

    def __post_init__(self) -> None:
        self.names = self.detector.names

    @override
    def detect_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Detections]]:
        backend = create_torch_backend(deepcopy(self.detector).to(self.options.device), self.imgsz, self.options.amp)
        return detect_objects(backend, frames, conf=MIN_SCORE, iou=NMS_IOU)


class TransformersModel(LabellingModel):
    """A detector of the transformers library. A text-prompted one is prompted with `class_names`."""

    imgsz = TRANSFORMERS_IMGSZ

    def __init__(self, model_name: str, class_names: list[str], device: torch.device) -> None:
        try:
            import transformers
        except ImportError as error:
            raise YolonsaError(f"labeller={model_name} needs transformers: pip install 'yolonsa[detr]'") from error
        try:
            config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
            is_prompted = type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
            task = "zero-shot-object-detection" if is_prompted else "object-detection"
            self._pipeline = transformers.pipeline(task, model_name, device=device, trust_remote_code=False)
        except Exception as error:  # the hub client and transformers have no common base class
            raise YolonsaError(
                f"labeller={model_name} is neither a weights file nor a transformers detector ({format_error(error)})."
            ) from error
        self.names = class_names if is_prompted else list(dict.fromkeys(config.id2label.values()))
        self._arguments: dict[str, Any] = {"candidate_labels": class_names} if is_prompted else {}

    @override
    def detect_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Detections]]:
        for frame in frames:
            rows = self._pipeline(Image.fromarray(frame.image), threshold=MIN_SCORE, **self._arguments)
            rows.sort(key=lambda row: -row["score"])
            corners = [[row["box"][key] for key in ("xmin", "ymin", "xmax", "ymax")] for row in rows]
            boxes = np.reshape(corners, (-1, 4)) / np.tile(frame.image.shape[1::-1], 2)
            classes = np.array([self.names.index(row["label"]) for row in rows], np.int16)
            scores = np.array([row["score"] for row in rows], np.float32)
            yield frame, Detections(boxes.clip(0, 1).astype(np.float32), classes, scores)


def load_user_model(model_name: str, class_names: list[str], imgsz: int, options: TrainerOptions) -> LabellingModel:
    """Load the value of `labeller=`: a `.pt` file or official checkpoint, or a transformers model's name or directory.

    Raises:
        YolonsaError: If `model_name` is not a trained detector.
    """
    if loaded := load_initial_detector(model_name, pretrained=True):
        return DetectorModel(loaded[0], max(imgsz, loaded[1]), options)
    if model_name.lower().endswith((".pt", ".yaml")):
        raise YolonsaError(f"labeller={model_name} is not an existing weights file or an official checkpoint.")
    return TransformersModel(model_name, class_names, options.device)
