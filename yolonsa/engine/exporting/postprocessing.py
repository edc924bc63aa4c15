"""The selection of final detections inside an export: embedded NMS, or the top-k of an NMS-free head."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.ops import box_convert

from yolonsa.boxes import apply_nms
from yolonsa.engine.inference.backends import convert_to_candidates
from yolonsa.engine.inference.class_filter import filter_classes
from yolonsa.engine.inference.predictor import InferenceBackend


@dataclass(frozen=True)
class Postprocessing:
    """The settings of `DetectionSelector`.

    Attributes:
        conf: The threshold of each class.
        iou: The IoU threshold of NMS, or None for no NMS.
        max_det: The number of output rows for each image.
    """

    conf: list[float]
    iou: float | None
    max_det: int

    def create_reference_backend(self, backend: InferenceBackend) -> InferenceBackend:
        """Return `backend` with these settings applied by the predictor's code, which the export does not share."""
        filtered = filter_classes(backend, self.conf)

        def compute_candidates(images: Tensor) -> Tensor:
            boxes = apply_nms(filtered.candidates(images), 0, 1 if self.iou is None else self.iou, self.max_det)
            rows = torch.cat([boxes.xyxy, boxes.scores[..., None], boxes.classes[..., None]], 2)
            rows = pad(rows * boxes.objects[..., None], (0, 0, 0, self.max_det - rows.shape[1]))
            return convert_to_candidates(rows, len(self.conf))

        return replace(backend, candidates=compute_candidates, embedded_conf=self.conf)


class DetectionSelector(nn.Module):
    """Traces to the graph that `settings` describes. Its NMS exists only in the traced graph."""

    def __init__(self, settings: Postprocessing) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, candidates: Tensor) -> Tensor:
        """Map (B, 4 + classes, N) candidates to (B, max_det, 6) rows of left, top, right, bottom, score and class.

        The rows are in descending order of score, and the unused ones are 0.
        """
        settings, cxcywh, scores = self.settings, candidates[:, :4].transpose(1, 2), candidates[:, 4:]
        class_count, candidate_count = len(settings.conf), scores.shape[2]
        if settings.iou is not None:
            scores = scores * (scores > torch.tensor(settings.conf)[:, None])
            image, class_index, column = _NonMaxSuppression.apply(cxcywh, scores, settings).unbind(1)
            kept, flat_scores = (image * class_count + class_index) * candidate_count + column, scores.flatten()
            scores = torch.zeros_like(flat_scores).scatter(0, kept, flat_scores[kept]).reshape_as(scores)
        top_scores, indices = pad(scores.flatten(1), (0, settings.max_det)).topk(settings.max_det)
        classes = indices.div(candidate_count, rounding_mode="trunc")
        boxes = cxcywh.gather(1, (indices - classes * candidate_count)[..., None].expand(-1, -1, 4))
        rows = torch.cat([box_convert(boxes, "cxcywh", "xyxy"), top_scores[..., None], classes[..., None].float()], 2)
        return rows * (top_scores[..., None] > 0)


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's operator, which handles every image and class in one node. It returns (K, 3) image, class and box."""

    @staticmethod
    def forward(context: Any, cxcywh: Tensor, scores: Tensor, settings: Postprocessing) -> Tensor:
        return torch.zeros(2, 3, dtype=torch.long)  # the tracer needs only the rank and the type

    @staticmethod
    def symbolic(graph: Any, cxcywh: Any, scores: Any, settings: Postprocessing) -> Any:
        limits = (settings.max_det, float(settings.iou or 0), 1e-12)  # the score limit excludes only the zeroed scores
        constants = [graph.op("Constant", value_t=torch.tensor([limit])) for limit in limits]
        return graph.op("NonMaxSuppression", cxcywh, scores, *constants, center_point_box_i=1)
