"""The initial model as the baseline of a run, and its scores."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from yolonsa.class_names import match_names
from yolonsa.config import TrainConfig
from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.inference.predictor import InferenceBackend, create_torch_backend, evaluate_backend
from yolonsa.evaluation.scorer import Evaluation


@dataclass(frozen=True)
class InitialModel:
    """The unmodified weights of `model=`, mapped to the classes of the data.

    Attributes:
        detector: The model, with its original class names.
        trained_imgsz: The image size that it was trained at.
        names: The class names of the data.
    """

    detector: Detector
    trained_imgsz: int
    names: list[str]

    @property
    def class_indices(self) -> dict[int, int]:
        """The model's class index for each class index of the data that it knows by name."""
        return match_names(self.names, self.detector.names)

    @property
    def knows_all_classes(self) -> bool:
        """Whether the model has every class of the data."""
        return len(self.class_indices) == len(self.names)

    @property
    def has_same_classes(self) -> bool:
        """Whether the model has every class of the data, and no other."""
        return self.knows_all_classes and len(self.detector.names) == len(self.names)

    @property
    def is_general(self) -> bool:
        """Whether the model has every class of the data, and others."""
        return self.knows_all_classes and not self.has_same_classes

    def create_backend(self, device: torch.device, imgsz: int, amp: bool) -> InferenceBackend:
        """Return the model as a backend that predicts the data's classes. An unknown class scores 0."""
        backend = create_torch_backend(deepcopy(self.detector).to(device), imgsz, amp)
        data_rows = [*range(4), *(4 + index for index in self.class_indices)]
        model_rows = [*range(4), *(4 + index for index in self.class_indices.values())]

        def compute_candidates(images: Tensor) -> Tensor:
            candidates = backend.candidates(images)
            selected = candidates.new_zeros(len(images), 4 + len(self.names), candidates.shape[2])
            selected[:, data_rows] = candidates[:, model_rows]
            return selected

        return replace(backend, names=self.names, candidates=compute_candidates)

    def evaluate(
        self, records: list[Record], config: TrainConfig, device: torch.device, tile: int | None = None
    ) -> Evaluation | None:
        """Score the model on the classes that it knows, with tiles of `tile` pixels.

        A model of exactly these classes is also scored at its trained size, and the higher score is returned,
        because the model was usable at that size before the run.

        Returns:
            The evaluation, or None if `records` hold no box of a known class.
        """
        known_indices = list(self.class_indices)
        records = [record.filter_by_mask(np.isin(record.classes, [IGNORE, *known_indices])) for record in records]
        if not any((record.classes >= 0).any() for record in records):
            return None
        sizes = dict.fromkeys([config.imgsz, self.trained_imgsz] if self.has_same_classes else [config.imgsz])
        backends = (replace(self.create_backend(device, size, config.amp), tile=tile) for size in sizes)
        evaluations = (
            evaluate_backend(backend, records, config.metric, max_det=config.max_det) for backend in backends
        )
        return max(evaluations, key=lambda evaluation: evaluation.score.ap50)
