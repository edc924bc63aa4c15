"""A `Score` under the attribute names of Ultralytics' `DetMetrics`, which existing scripts read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from yolonsa.evaluation.scorer import RECALLS, Score

METRIC_KEYS = tuple(f"metrics/{name}(B)" for name in ("precision", "recall", "mAP50", "mAP50-95"))


@dataclass(frozen=True)
class BoxMetrics:
    """Fractions. Precision `p` and recall `r` are at each class's best F1, and `mp` and `mr` are their means.

    `p`, `r`, `ap50` and `ap` have an entry for each class in `ap_class_index`: those with a labelled box. `maps` has
    one for every class, with `map` for the others.
    """

    mp: float
    mr: float
    map50: float
    map: float
    p: NDArray[np.float64]
    r: NDArray[np.float64]
    ap50: NDArray[np.float64]
    ap: NDArray[np.float64]
    ap_class_index: list[int]
    maps: NDArray[np.float64]


@dataclass(frozen=True)
class DetectionMetrics:
    """What `model.train` returns."""

    names: dict[int, str]
    box: BoxMetrics

    @property
    def fitness(self) -> float:
        """AP50-95 as a fraction, which is Ultralytics' fitness."""
        return self.box.map

    @property
    def results_dict(self) -> dict[str, float]:
        """The mean metrics and the fitness, under Ultralytics' keys."""
        means = self.box.mp, self.box.mr, self.box.map50, self.box.map
        return dict(zip(METRIC_KEYS, means, strict=True)) | {"fitness": self.fitness}


def convert_score(score: Score, names: list[str]) -> DetectionMetrics:
    """Convert a score in percent to Ultralytics' names and units.

    Args:
        score: A score of at least one class.
        names: The model's class names, in index order.

    Returns:
        The same score as fractions.
    """
    rows, class_indices = list(score.classes.values()), [names.index(name) for name in score.classes]
    curves = np.array([row.precision for row in rows]) / 100
    best_f1_indices = (curves * RECALLS / np.maximum(curves + RECALLS, 1e-9)).argmax(1)
    precision, recall = curves[range(len(rows)), best_f1_indices], RECALLS[best_f1_indices]
    ap50, ap = np.array([(row.ap50, row.ap50_95) for row in rows]).T / 100
    maps = np.full(len(names), ap.mean())
    maps[class_indices] = ap
    mp, mr, map50, map50_95 = (float(values.mean()) for values in (precision, recall, ap50, ap))
    box = BoxMetrics(mp, mr, map50, map50_95, precision, recall, ap50, ap, class_indices, maps)
    return DetectionMetrics(dict(enumerate(names)), box)
