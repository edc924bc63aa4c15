"""Pseudo-labels for the classes that the dataset of a labelled image does not annotate.

Those classes get no background loss there, so a missed object costs little and a false one is never corrected. The
threshold is therefore fixed and high, where that of an unlabelled image adapts.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from yolonsa.adaptation.pseudo_labels import DetectionLimits, extract_detections
from yolonsa.boxes import Boxes, iterate_iou_chunks
from yolonsa.detectors.protocol import Detector

COMPLETION_CONF = 0.4
DUPLICATE_IOU = 0.7  # a detection that overlaps an existing label more is the same object


@dataclass(frozen=True)
class LabelCompleter:
    """Adds a model's confident detections to the labels of a batch, with static shapes.

    Attributes:
        model: A detector in eval mode.
        known_classes: (classes,) mask of the classes that `model` has been trained on.
        image_indices: (N,) batch indices of the images whose stream lacks one of `known_classes`.
        conf: The minimum score of a pseudo-label.
        limits: The number of candidates and detections per image.
    """

    model: Detector
    known_classes: Tensor
    image_indices: Tensor
    conf: float
    limits: DetectionLimits

    def compute_candidates(self, images: Tensor) -> Tensor:
        """Return the model's (N, 4 + classes, P) candidates for `image_indices` of the (B, H, W, 3) uint8 `images`."""
        return self.model.candidates(self.model(images[self.image_indices].permute(0, 3, 1, 2) / 255))

    def complete_labels(self, labels: Boxes, candidates: Tensor) -> Boxes:
        """Append the detections of each image's unannotated classes.

        Args:
            labels: (B, M) labels with `annotated` masks of one tile per image.
            candidates: The result of `compute_candidates`.

        Returns:
            (B, M + K) labels. Their masks are unchanged.
        """
        assert labels.annotated is not None
        existing = labels[self.image_indices]
        missing_classes = ~labels.annotated[self.image_indices, 0] & self.known_classes
        candidates = candidates * pad(missing_classes, (4, 0), value=True)[..., None]
        detections = extract_detections(candidates, self.limits)
        keep = detections.scores >= self.conf
        for chunk, iou in iterate_iou_chunks(existing.xyxy, detections.xyxy):
            keep[:, chunk] &= (iou * existing.objects[..., None]).amax(1) <= DUPLICATE_IOU
        # Each image takes its row of the detections, or the first row as padding if it has none.
        is_row = torch.arange(len(labels), device=keep.device)[:, None] == self.image_indices
        added = detections.filter_by_mask(keep)[is_row.byte().argmax(1)].filter_by_mask(is_row.any(1, keepdim=True))
        return labels.append_boxes(replace(added, scores=torch.ones_like(added.scores)))
