"""Paired bootstrap confidence intervals for differences in AP50, and a forecast of the interval of one AP50."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from yolonsa.errors import YolonsaError
from yolonsa.evaluation.scorer import Evaluation, compute_average_precision

RESAMPLE_COUNT = 1000
NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval
INTRA_IMAGE_CORRELATION = 0.1  # objects of one image are detected or missed together


@dataclass(frozen=True)
class Interval:
    """An estimate and the bounds of its 95% confidence interval."""

    mean: float
    low: float
    high: float


def compute_paired_difference(first: list[Evaluation], second: list[Evaluation]) -> Interval:
    """Estimate the AP50 of `first` minus that of `second`, resampling the same images for both.

    Args:
        first: One evaluation for each seed. Their AP50 values are averaged.
        second: The same for the baseline.

    Returns:
        The difference in percentage points, with its 95% bootstrap interval.

    Raises:
        YolonsaError: If the evaluations do not cover the same images.
    """
    images = sorted(record.image for record in first[0].records)
    if any(sorted(record.image for record in evaluation.records) != images for evaluation in first + second):
        raise YolonsaError("A paired comparison is not possible: the runs were evaluated on different val images.")
    probabilities = np.full(len(images), 1 / len(images))
    resamples = np.random.default_rng(0).multinomial(len(images), probabilities, RESAMPLE_COUNT)
    weights = np.vstack([np.ones(len(images), int), resamples])  # row 0 is the original sample

    def compute_mean_ap50(evaluations: list[Evaluation]) -> NDArray[np.float64]:
        values = []
        for evaluation in evaluations:
            sorted_positions = np.argsort([record.image for record in evaluation.records]).argsort()
            values.append(compute_weighted_ap50(evaluation, weights[:, sorted_positions]))
        return np.mean(values, 0)

    differences = compute_mean_ap50(first) - compute_mean_ap50(second)
    low, high = np.percentile(differences[1:], [2.5, 97.5])
    return Interval(float(differences[0]), float(low), float(high))


def compute_weighted_ap50(evaluation: Evaluation, weights: NDArray[np.int64]) -> NDArray[np.float64]:
    """Compute AP50 on resamples of the images, reusing the matches of `evaluation`.

    Args:
        evaluation: The original sample.
        weights: (resamples, images) the multiplicity of each image.

    Returns:
        (resamples,) AP50 in percent, averaged over the classes that have a ground truth box in the resample.
    """
    ap_sums, class_counts = np.zeros(len(weights)), np.zeros(len(weights))
    for matches in evaluation.matches.values():
        # Recall changes only at a true positive, so false positives matter only as a count ranked before each.
        is_true, is_false = matches.true_positives[0], matches.false_positives[0]
        true_positive_images = matches.image_indices[is_true]
        preceding_false_counts = is_false.cumsum()[is_true]
        false_positive_images = matches.image_indices[is_false][: preceding_false_counts.max(initial=0)]
        for row, (counts, truth_count) in enumerate(zip(weights, weights @ matches.ground_truth_counts, strict=True)):
            if truth_count:
                true_counts = counts[true_positive_images].cumsum()
                false_counts = np.append(0, counts[false_positive_images].cumsum())[preceding_false_counts]
                ap_sums[row] += compute_average_precision(true_counts, false_counts, truth_count, evaluation.metric)
                class_counts[row] += 1
    return ap_sums / np.maximum(class_counts, 1)


def forecast_ap50_margin(object_counts: NDArray[np.number], image_count: int) -> float | None:
    """Forecast the half-width of the 95% bootstrap interval of AP50, before any image is labelled.

    A class's AP is modelled as a binomial proportion of its objects at 50%, where its variance is largest, with Kish's
    design effect for objects that share an image. Classes are independent.

    Args:
        object_counts: (images, classes) the objects in a pilot sample, or `estimate_object_counts` of it.
        image_count: The number of images to be labelled.

    Returns:
        Percentage points of the mean AP50 of the classes in `object_counts`, or None if it has no object.
    """
    counts = object_counts[:, object_counts.any(0)]
    if not counts.size:
        return None
    cluster_sizes = (counts**2).sum(0) / counts.sum(0)
    variances = 50**2 * (1 + INTRA_IMAGE_CORRELATION * (cluster_sizes - 1)) / (image_count * counts.mean(0))
    return min(50.0, float(NORMAL_QUANTILE * np.sqrt(variances.sum()) / len(variances)))
