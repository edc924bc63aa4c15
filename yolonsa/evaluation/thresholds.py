"""Precision, recall and F1 at a confidence threshold, and the thresholds that maximise F1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from yolonsa.evaluation.matching import Matches

CANDIDATE_THRESHOLDS = np.arange(1, 1000) / 1000  # three decimals, so that a printed threshold is exact
MIN_CLASS_BOXES = 10  # a class with fewer ground truth boxes would overfit its own threshold


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics, at IoU 0.5 and in percent, of the detections whose score exceeds `conf`.

    Attributes:
        conf: The threshold. None for a mean over classes whose thresholds differ.
        precision: The percentage of those detections that are true positives, or 0 if there is none.
        recall: The percentage of the ground truth boxes that they match.
        f1: The harmonic mean of `precision` and `recall`. For several classes, the mean of their F1.
    """

    conf: float | None
    precision: float
    recall: float
    f1: float


def compute_operating_point(matches: Matches, conf: float) -> OperatingPoint:
    """Return the metrics of one class at the threshold `conf`."""
    return OperatingPoint(conf, *compute_threshold_curves(matches, [conf])[:, 0].tolist())


def compute_threshold_curves(matches: Matches, thresholds: ArrayLike = CANDIDATE_THRESHOLDS) -> NDArray[np.float64]:
    """Return the (3, T) precision, recall and F1 of one class, in percent, at each of the (T,) `thresholds`."""
    # Compared in float32, as the predictor does.
    kept_counts = np.searchsorted(-matches.scores, -np.asarray(thresholds, np.float32), side="left")
    true_counts, false_counts = (
        np.append(0, flags[0].cumsum())[kept_counts] for flags in (matches.true_positives, matches.false_positives)
    )
    detection_counts, truth_count = true_counts + false_counts, matches.ground_truth_counts.sum()
    denominators = [np.maximum(detection_counts, 1), truth_count, (detection_counts + truth_count) / 2]
    return np.stack([100 * true_counts / denominator for denominator in denominators])


def select_operating_points(matches: dict[int, Matches]) -> tuple[dict[int, OperatingPoint], OperatingPoint | None]:
    """Select the thresholds that maximise F1.

    Args:
        matches: The matches by class index.

    Returns:
        The point of each class, and the class means at the best threshold shared by all classes, which is None if
        `matches` is empty. A class with under `MIN_CLASS_BOXES` boxes or no true positive takes the shared threshold.
    """
    if not matches:
        return {}, None
    curves = {index: compute_threshold_curves(class_matches) for index, class_matches in matches.items()}
    shared_point, points = _select_max_f1(np.mean(list(curves.values()), 0)), {}
    for index, class_matches in matches.items():
        if class_matches.ground_truth_counts.sum() >= MIN_CLASS_BOXES and curves[index][2].any():
            points[index] = _select_max_f1(curves[index])
        else:
            points[index] = compute_operating_point(class_matches, shared_point.conf or 0)
    return points, shared_point


def average_operating_points(points: list[OperatingPoint]) -> OperatingPoint | None:
    """Return the class means of `points`, or None if it is empty."""
    if not points:
        return None
    conf = points[0].conf if len({point.conf for point in points}) == 1 else None
    return OperatingPoint(conf, *np.mean([(point.precision, point.recall, point.f1) for point in points], 0).tolist())


def _select_max_f1(curves: NDArray[np.float64]) -> OperatingPoint:
    """Return the median of the thresholds with maximal F1, which is the most robust to small changes of the scores."""
    indices = np.flatnonzero(curves[2] == curves[2].max())
    index = indices[len(indices) // 2]
    return OperatingPoint(float(CANDIDATE_THRESHOLDS[index]), *curves[:, index].tolist())
