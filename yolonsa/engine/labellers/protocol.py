"""The interface between a run and a labeller, which predicts boxes for the unlabelled target images."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from yolonsa.datasets.io.bit_depth import get_intensity_ranges
from yolonsa.datasets.io.intensity import attach_intensity_ranges
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.records import Record
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.engine.training.trainer import TrainerOptions
from yolonsa.schemes import Stage

DAMAGED_IMAGES_KEY = "damaged_images"  # in `labeller_state`: the unreadable images, whose labels are void


@dataclass(frozen=True)
class PseudoLabels:
    """Scored boxes of I images, N in total, on the CPU. The stage that trains on them applies the score threshold.

    Attributes:
        images: The I image paths. An image with no box is listed too, and trains as background.
        counts: (I,) number of boxes of each image. The rows of the other tensors are in this order.
        boxes: (N, 4) x1, y1, x2, y2, as fractions of the image's width and height.
        classes: (N,) indices into the class names of the data.
        scores: (N,) confidences from 0 to 1.
        labeller_state: Tensors that only the labeller reads, in `Labeller.refine_labels`. Its names must differ from
            those of the other attributes.
    """

    images: list[str]
    counts: Tensor
    boxes: Tensor
    classes: Tensor
    scores: Tensor
    labeller_state: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_records(cls, records: list[Record]) -> Self:
        """Invert `to_records`. Each record has scores."""
        boxes, classes, scores = (
            torch.from_numpy(np.concatenate([getattr(record, name) for record in records]))
            for name in ("boxes", "classes", "scores")
        )
        counts = torch.tensor([len(record.classes) for record in records])
        return cls([record.image for record in records], counts, boxes, classes.long(), scores)

    def to_records(self) -> list[Record]:
        """Return one record for each image, with its boxes, classes and scores."""
        offsets = self.counts.cumsum(0).numpy()[:-1]
        columns = (np.split(tensor.numpy(), offsets) for tensor in (self.boxes, self.classes, self.scores))
        return [
            Record(image, boxes, classes.astype(np.int16), False, scores)
            for image, boxes, classes, scores in zip(self.images, *columns, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return a flat dictionary that `torch.load(weights_only=True)` can read back."""
        ranges = get_intensity_ranges(self.images[0]) if self.images else {}
        state: dict[str, Any] = vars(self) | {"images": list(map(str, self.images)), "intensity_ranges": ranges}
        return state.pop("labeller_state") | state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Invert `state_dict`."""
        labeller_state = dict(state)
        values = {name: labeller_state.pop(name) for name in ("images", "counts", "boxes", "classes", "scores")}
        if ranges := labeller_state.pop("intensity_ranges", None):
            values["images"] = attach_intensity_ranges(values["images"], ranges)
        return cls(**values, labeller_state=labeller_state)


@dataclass(frozen=True)
class LabellingResult:
    """The labels of a labeller stage, and the record of any training that produced them.

    Attributes:
        labels: The labels that later stages train on.
        steps: The number of optimiser steps taken.
        rows: Rows for the run's results.csv.
        notes: Lines for the run's notes.
    """

    labels: PseudoLabels
    steps: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LabellerContext:
    """The part of a run that a labeller may read. It has no val images, so val labels cannot affect a pseudo-label.

    Attributes:
        names: The class names of the data.
        streams: The training records of each stream: source, labelled and unlabelled.
        imgsz: The run's `imgsz`.
        trainer_options: The device, seed and precision. It describes one process, however many the run has.
        save_seconds: The interval between checkpoints of a labeller that trains.
        add_relighting: Returns the loader with a stage's `relight` applied to its source images.
        model_cache: Frozen models by name. It lasts for the whole run, so that each is loaded once.
        trained_detector: The unmodified `model=` and its trained `imgsz`, if it is a trained detector.
        tile_cache: The run's image cache, if `streams` hold tiles. It lets them share the decoding of their file.
        distributed: The run's processes, among which `map_shards` divides the images.
    """

    names: list[str]
    streams: dict[str, list[Record]]
    imgsz: int
    trainer_options: TrainerOptions
    save_seconds: float
    add_relighting: Callable[[BatchLoader, Stage], BatchLoader]
    model_cache: dict[str, nn.Module]
    trained_detector: tuple[Detector, int] | None = None
    tile_cache: ImageCache | None = None
    distributed: DistributedContext = field(default_factory=DistributedContext)


class Labeller(ABC):
    """Predicts boxes for the unlabelled stream, once, for later stages to train on.

    A run calls `plan_stage` before any training. It then constructs a new labeller from the planned stage, and calls
    `label_images` once and `refine_labels` once for each later stage with `labels: both`. A resumed run skips those
    whose results are stored. So:

    - The constructor must be cheap. Load models on first use, into `context.model_cache`.
    - Only the main process plans. Every process calls the other two methods, and the main process's labels are used.
    - No method may rely on an earlier call. Pass values on in the planned stage or in `PseudoLabels.labeller_state`.
    - Results must depend only on the stage, the context and the arguments, with random draws seeded from them.
    """

    def __init__(self, stage: Stage, context: LabellerContext) -> None:
        self.stage, self.context = stage, context

    @abstractmethod
    def plan_stage(self, budget_seconds: float | None, detector_image_seconds: float) -> tuple[Stage, float]:
        """Fix every setting that depends on the machine or on the time budget.

        Args:
            budget_seconds: The stage's share of `time=`, or None without a budget. Later stages get what is unused.
            detector_image_seconds: The detector's inference time for one image at `imgsz`, summed over the later
                calls of `refine_labels`. Those calls count against this stage's budget.

        Returns:
            The stage with `steps` and those settings set, and its estimated duration in seconds.
        """

    @abstractmethod
    def label_images(self, directory: StageDirectory, emit_event: EventEmitter) -> LabellingResult:
        """Label the unlabelled stream, or the subset of it that the planned stage specifies.

        Args:
            directory: Holds the checkpoint that an interrupted call continues from. Only the main process may use it.
            emit_event: Receives the step events of any training.

        Returns:
            The labels, and the record of any training.
        """

    @abstractmethod
    def refine_labels(self, labels: PseudoLabels, detector: Detector) -> PseudoLabels:
        """Combine this labeller's labels with the predictions of the detector trained so far.

        Args:
            labels: The labels that `label_images` returned.
            detector: The result of the previous detector stage. It must not be modified.

        Returns:
            New labels for the same images.
        """

    def split_labels(self, labels: PseudoLabels) -> dict[str, tuple[PseudoLabels, set[int]]]:
        """Return, by name, the labels and class indices of each model that `labels` came from, for their agreement."""
        return {self.stage.name: (labels, set(range(len(self.context.names))))}

    def describe_plan(self) -> list[str]:
        """Return lines for the run's plan, which say how the planned stage labels each class."""
        return []

    def count_epochs(self) -> float:
        """Return the planned stage's passes over its training set, for callbacks. 1 if the labeller does not train."""
        return 1.0
