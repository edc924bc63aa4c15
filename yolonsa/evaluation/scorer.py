"""Average precision and best F1, computed the same way for every detector and every export."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from yolonsa.config import Metric
from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.matching import Detections, Matches, match_detections
from yolonsa.evaluation.thresholds import OperatingPoint, average_operating_points, select_operating_points
from yolonsa.files import write_atomically

FORMAT_VERSION = 2  # 1 lacks the classes of regions and the annotated classes
METRIC_NAMES = {"coco": "COCO 101-point AP", "voc": "VOC all-point AP"}
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class ClassScore:
    """The metrics of one class.

    Attributes:
        ap50: Average precision at IoU 0.5, in percent.
        ap50_95: Its mean over IoU 0.5 to 0.95, in percent.
        boxes: The number of ground truth boxes.
        best_f1: The maximum F1 at IoU 0.5, in percent.
        threshold: The minimum confidence that gives `best_f1`.
        precision: Interpolated precision at IoU 0.5 for each of `RECALLS`, in percent.
        operating_point: The suggested threshold, with its precision, recall and F1. None in files before 0.4.0.
    """

    ap50: float
    ap50_95: float
    boxes: int
    best_f1: float
    threshold: float
    precision: list[float]
    operating_point: OperatingPoint | None = None


@dataclass(frozen=True)
class Score:
    """Class means in percent. A class with no ground truth box is excluded from `classes` and from the means.

    `operating_point` is the mean of those of `classes`, and `shared_operating_point` that of the best single threshold.
    """

    metric: str
    images: int
    ap50: float
    ap50_95: float
    classes: dict[str, ClassScore]
    operating_point: OperatingPoint | None = None
    shared_operating_point: OperatingPoint | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        classes = {name: ClassScore(**row | _parse_operating_points(row)) for name, row in values["classes"].items()}
        points = _parse_operating_points(values)
        return cls(values["metric"], values["images"], values["ap50"], values["ap50_95"], classes, **points)

    def suggest_thresholds(self, names: list[str]) -> dict[str, float]:
        """Return the suggested `conf` of each of `names`, or nothing if no detection is a true positive.

        A class with no ground truth box takes the shared threshold.
        """
        if not (shared_point := self.shared_operating_point) or not shared_point.f1:
            return {}
        points = {name: row.operating_point for name, row in self.classes.items()}
        return {name: (points.get(name) or shared_point).conf or 0 for name in names}


@dataclass(frozen=True)
class Evaluation:
    """The ground truth and the detections of the same images, in the same order.

    The detections of a class that an image is not annotated for are discarded, so nothing scores or displays them.
    """

    names: list[str]
    records: list[Record]
    detections: list[Detections]
    metric: Metric = "coco"

    def __post_init__(self) -> None:
        detections = [
            image if record.annotated is None else image.filter_by_mask(record.annotated[image.classes])
            for record, image in zip(self.records, self.detections, strict=True)
        ]
        object.__setattr__(self, "detections", detections)

    @cached_property
    def matches(self) -> dict[int, Matches]:
        """The matches by class index, for each class that has a ground truth box."""
        return match_detections(self.records, self.detections, self.metric)

    @cached_property
    def score(self) -> Score:
        """The per-class metrics and their means."""
        points, shared_point = select_operating_points(self.matches)
        classes = {
            self.names[index]: replace(_score_class(matches, self.metric), operating_point=points[index])
            for index, matches in self.matches.items()
        }
        class_count = max(1, len(classes))
        ap50 = sum(row.ap50 for row in classes.values()) / class_count
        ap50_95 = sum(row.ap50_95 for row in classes.values()) / class_count
        mean_point = average_operating_points(list(points.values()))
        return Score(METRIC_NAMES[self.metric], len(self.records), ap50, ap50_95, classes, mean_point, shared_point)

    def save(self, path: Path) -> None:
        """Write the evaluation to `path` atomically, as an NPZ file."""
        arrays: dict[str, Any] = {"format": FORMAT_VERSION, "metric": self.metric, "names": self.names}
        arrays["images"] = [record.image for record in self.records]
        all_classes = np.ones(len(self.names), bool)
        arrays["annotated"] = [all_classes if record.annotated is None else record.annotated for record in self.records]
        records = [
            replace(record, region_classes=np.full_like(record.classes, IGNORE))
            if record.region_classes is None
            else record
            for record in self.records
        ]
        arrays |= _pack_arrays("true", records, ["boxes", "classes", "region_classes"])
        arrays |= _pack_arrays("found", self.detections, ["boxes", "classes", "scores"])
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        with np.load(path) as file:
            if file["format"] > FORMAT_VERSION:
                raise YolonsaError(f"{path} has format {file['format']}, expected {FORMAT_VERSION}. Upgrade yolonsa.")
            truths = _unpack_arrays("true", file, ["boxes", "classes"])
            records = [Record(image, *arrays) for image, arrays in zip(file["images"].tolist(), truths, strict=True)]
            if file["format"] > 1:
                rows = zip(records, file["annotated"], _unpack_arrays("true", file, ["region_classes"]), strict=True)
                records = [
                    replace(record, annotated=None if annotated.all() else annotated, region_classes=region_classes)
                    for record, annotated, [region_classes] in rows
                ]
            detections = [Detections(*row) for row in _unpack_arrays("found", file, ["boxes", "classes", "scores"])]
            return cls(file["names"].tolist(), records, detections, file["metric"].item())


def compute_average_precision(
    true_counts: NDArray[Any], false_counts: NDArray[Any], truth_count: float, metric: Metric
) -> float:
    """Integrate the interpolated precision-recall curve.

    Args:
        true_counts: (N,) cumulative true positives, by descending score.
        false_counts: (N,) cumulative false positives.
        truth_count: The number of ground truth boxes.
        metric: "coco" samples the curve at `RECALLS`; "voc" integrates all of it.

    Returns:
        Average precision in percent.
    """
    precision = _interpolate_precision(true_counts, false_counts)
    if metric == "voc":
        return float(np.diff(true_counts, prepend=0) @ precision[:-1] / truth_count)
    return float(precision[np.searchsorted(true_counts / truth_count, RECALLS)].mean())


def _interpolate_precision(true_counts: NDArray[Any], false_counts: NDArray[Any]) -> NDArray[np.float64]:
    """Return (N + 1,): the maximum precision at each rank or a later one, then 0 for unreached recalls."""
    precision = np.append(100 * true_counts / np.maximum(true_counts + false_counts, 1), 0)
    return np.maximum.accumulate(precision[::-1])[::-1]


def _score_class(matches: Matches, metric: Metric) -> ClassScore:
    truth_count = int(matches.ground_truth_counts.sum())
    counts = list(zip(matches.true_positives.cumsum(1), matches.false_positives.cumsum(1), strict=True))
    aps = [compute_average_precision(*threshold_counts, truth_count, metric) for threshold_counts in counts]
    true_counts, false_counts = counts[0]
    curve = _interpolate_precision(true_counts, false_counts)[np.searchsorted(true_counts / truth_count, RECALLS)]
    # A threshold cannot separate tied scores, so only the last of each tie is a candidate. Entry 0 keeps no detection.
    is_last_of_tie = np.diff(matches.scores, append=-1) != 0
    f1 = np.append(0, 200 * true_counts / (true_counts + false_counts + truth_count) * is_last_of_tie)
    threshold = float(np.append(1, matches.scores)[f1.argmax()])
    return ClassScore(aps[0], float(np.mean(aps)), truth_count, float(f1.max()), threshold, curve.round(2).tolist())


def _parse_operating_points(values: dict[str, Any]) -> dict[str, Any]:
    keys = ("operating_point", "shared_operating_point")
    return {key: OperatingPoint(**values[key]) for key in keys if values.get(key)}


def _pack_arrays(prefix: str, images: list[Record] | list[Detections], fields: list[str]) -> dict[str, Any]:
    """Concatenate each of `fields` over `images`, and add the offset of each image."""
    arrays = {f"{prefix}_{name}": np.concatenate([getattr(image, name) for image in images] or [[]]) for name in fields}
    return arrays | {f"{prefix}_starts": np.cumsum([0, *(len(image.classes) for image in images)])}


def _unpack_arrays(prefix: str, file: Any, fields: list[str]) -> list[list[Any]]:
    arrays = [file[f"{prefix}_{name}"] for name in fields]
    return [[array[start:end] for array in arrays] for start, end in pairwise(file[f"{prefix}_starts"])]
