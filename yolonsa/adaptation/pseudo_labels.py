"""Pseudo-labels with adaptive per-class thresholds.

Scores fall under a domain shift and rise as a model adapts, by different amounts per class, so no fixed threshold
works. A class's threshold is its score-weighted mean score, which treats a score as the probability that the detection
is an object. Detections slightly below the threshold become ignored regions, so that false negatives are not trained as
background.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from yolonsa.boxes import (
    MIN_SCORE,
    OBJECT_SCORE,
    PADDING,
    Boxes,
    apply_nms,
    compute_detection_limit,
    iterate_iou_chunks,
    select_top_candidates,
)
from yolonsa.constants import IGNORE

MIN_THRESHOLD, MAX_THRESHOLD = 0.15, 0.5
MIN_CANDIDATES, MAX_CANDIDATES = 300, 10_000  # Fast NMS is quadratic in them
CANDIDATES_PER_OBJECT = 12  # a YOLO trains 10 cells on each object
MOMENT_DECAY, RECENT_DECAY = 0.98, 0.7  # per batch
WARMUP_IMAGE_COUNT = 40


@dataclass(frozen=True)
class DetectionLimits:
    """The number of candidates that enter NMS, and of detections that leave it, per image."""

    candidate_count: int
    max_det: int

    @classmethod
    def from_object_count(cls, object_count: int, max_det: int | None = None) -> Self:
        """Return the limits for images of up to `object_count` objects. An explicit `max_det` is kept."""
        candidate_count = max(MIN_CANDIDATES, CANDIDATES_PER_OBJECT * max(object_count, max_det or 0))
        return cls(min(candidate_count, MAX_CANDIDATES), max_det or compute_detection_limit(object_count))


def count_detected_objects(candidates: Tensor, min_conf: float = 0) -> int:
    """Return the most objects in one image of (B, 4 + classes, N) `candidates`. Synchronises with the host."""
    return int(apply_nms(candidates, max(OBJECT_SCORE, min_conf)).objects.sum(1).max())


def extract_detections(candidates: Tensor, limits: DetectionLimits | None = None) -> Boxes:
    """Convert (B, 4 + classes, N) `candidates` to padded detections.

    Without `limits`, they are derived from the candidates, which synchronises with the host.
    """
    limits = limits or DetectionLimits.from_object_count(count_detected_objects(candidates))
    return apply_fast_nms(select_top_candidates(candidates, limits.candidate_count), limits.max_det)


def apply_fast_nms(boxes: Boxes, max_det: int | None = None) -> Boxes:
    """Apply class-agnostic Fast NMS at IoU 0.5.

    Args:
        boxes: (B, M) detections in descending order of score.
        max_det: See `select_top_boxes`. If it is given, an accelerator does not synchronise with the host.

    Returns:
        (B, min(M, max_det)) padded detections above `MIN_SCORE` that overlap no higher-scoring box.
    """
    keep = boxes.scores > MIN_SCORE
    xyxy = boxes.xyxy[:, : max(1, int(keep.sum(1).max()))] if keep.is_cpu else boxes.xyxy
    for chunk, iou in iterate_iou_chunks(xyxy, xyxy):
        keep[:, : xyxy.shape[1]][:, chunk] &= iou.triu(1 - chunk.start).amax(1) <= 0.5
    return select_top_boxes(boxes.filter_by_mask(keep), max_det)


def fuse_boxes(first: Boxes, second: Boxes) -> Boxes:
    """Fuse the detections of two models. Boxes of the same class match above IoU 0.5.

    Args:
        first: (B, M) detections.
        second: (B, K) detections on the same images.

    Returns:
        Padded detections, limited by `select_top_boxes`. A matched pair has the score-weighted mean box and the mean
        score. An unmatched box has half its score.
    """
    same_class = (first.classes[..., None] == second.classes[:, None]) & first.objects[..., None]
    matches = torch.cat([iou > 0.5 for _, iou in iterate_iou_chunks(first.xyxy, second.xyxy)], 2) & same_class
    best_matches = [
        (image_matches * scores).max(1) for image_matches, scores in zip(matches, second.scores, strict=True)
    ]
    match_scores, match_indices = map(torch.stack, zip(*best_matches, strict=True))
    total = first.scores + match_scores
    xyxy = first.xyxy.lerp(second.gather(match_indices).xyxy, (match_scores / total.clamp(min=1e-6))[..., None])
    unmatched = replace(second.filter_by_mask(~matches.any(1)), scores=second.scores / 2)
    return select_top_boxes(Boxes(xyxy, first.classes, total / 2).append_boxes(unmatched))


def select_top_boxes(boxes: Boxes, max_det: int | None = None) -> Boxes:
    """Keep the `max_det` highest-scoring objects of each image. By default the limit follows the confident ones."""
    scores = boxes.scores * boxes.objects
    max_det = max_det or compute_detection_limit(int((scores > OBJECT_SCORE).sum(1).max()))
    return boxes.gather(scores.topk(min(max_det, scores.shape[1])).indices)


def compute_score_moments(scores: Tensor, classes: Tensor, class_count: int) -> Tensor:
    """Sum the scores above `MIN_SCORE`, and their squares, per class.

    Args:
        scores: Detection scores, of any shape.
        classes: Class indices of the same shape. Negative values are skipped.
        class_count: Number of classes.

    Returns:
        (2, class_count) sums. The first row is the expected number of objects.
    """
    valid_scores = (scores * ((classes >= 0) & (scores > MIN_SCORE))).flatten()
    moments = valid_scores.new_zeros(2, class_count)
    return moments.index_add_(1, classes.clamp(min=0).flatten(), torch.stack([valid_scores, valid_scores**2]))


def compute_adaptive_thresholds(moments: Tensor) -> Tensor:
    """Return the (classes,) score-weighted mean scores of (2, classes) `moments`, clamped to the threshold range."""
    return (moments[1] / moments[0].clamp(min=1e-9)).clamp(MIN_THRESHOLD, MAX_THRESHOLD)


def compute_class_thresholds(scores: Tensor, classes: Tensor, class_count: int) -> Tensor:
    """Return (class_count,) adaptive thresholds from the (N,) `scores` and `classes` of a dataset's detections."""
    return compute_adaptive_thresholds(compute_score_moments(scores, classes.long(), class_count))


def filter_pseudo_labels(boxes: Boxes, thresholds: Tensor, band: float, soft: bool = False) -> Boxes:
    """Convert detections to training targets.

    Args:
        boxes: (B, M) scored detections.
        thresholds: (classes,) minimum score of a label.
        band: Detections below `band` times the threshold become padding. Those between that and the threshold become
            ignored regions.
        soft: Keep the detections in the band as labels too, and weight every label by min(1, score / (1.5 *
            threshold)).

    Returns:
        (B, M) targets. Their scores are 1 unless `soft` is set.
    """
    threshold = thresholds[boxes.classes.clamp(min=0)]
    if soft:
        kept = boxes.objects & (boxes.scores >= band * threshold)
        return replace(boxes.filter_by_mask(kept), scores=(boxes.scores / (1.5 * threshold)).clamp(max=1))
    classes = boxes.classes.where(boxes.scores >= threshold, IGNORE)
    classes = classes.where(boxes.objects & (boxes.scores >= band * threshold), PADDING)
    return replace(boxes, classes=classes, scores=torch.ones_like(boxes.scores))


class PseudoLabelFilter(nn.Module):
    """Filters detections by thresholds that track their recent scores.

    Args:
        class_count: Number of classes.
        conf: A fixed threshold, or None for adaptive ones.
        band: See `filter_pseudo_labels`.
        soft: See `filter_pseudo_labels`.
        min_threshold: Lower bound of the adaptive thresholds.

    Attributes:
        moments: (2, classes) exponentially decayed sum of `compute_score_moments`.
        seen: The image count, decayed at the same rate.
        lately: (classes,) expected objects per image, with the faster `RECENT_DECAY`.
    """

    # The buffer names are keys in stored checkpoints.
    moments: Tensor
    seen: Tensor
    lately: Tensor

    def __init__(
        self, class_count: int, conf: float | None, band: float, soft: bool = False, min_threshold: float = 0
    ) -> None:
        super().__init__()
        self.conf, self.band, self.soft, self.min_threshold = conf, band, soft, min_threshold
        self.register_buffer("moments", torch.zeros(2, class_count))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("lately", torch.zeros(class_count))

    def forward(self, boxes: Boxes) -> Boxes:
        """Update the statistics with the (B, M) detections `boxes`, and return them as (B, M) training targets."""
        moments = compute_score_moments(boxes.scores, boxes.classes, self.moments.shape[1])
        self.moments.mul_(MOMENT_DECAY).add_(moments)
        self.lately.nan_to_num_().lerp_(moments[0] / len(boxes), 1 - RECENT_DECAY)
        self.seen.mul_(MOMENT_DECAY).add_(len(boxes))
        return filter_pseudo_labels(boxes, self.compute_thresholds(), self.band, self.soft)

    def compute_thresholds(self) -> Tensor:
        """Return the current (classes,) thresholds."""
        if self.conf is None:
            return compute_adaptive_thresholds(self.moments).clamp(min=self.min_threshold)
        return torch.full_like(self.moments[0], self.conf)

    def is_warmed_up(self) -> bool:
        """Return whether the statistics cover at least `WARMUP_IMAGE_COUNT` images."""
        return bool(self.seen >= WARMUP_IMAGE_COUNT)

    def estimate_object_counts(self) -> list[float]:
        """Return the moving average of the expected number of objects per image, for each class."""
        return (self.moments[0] / self.seen.clamp(min=1)).tolist()
