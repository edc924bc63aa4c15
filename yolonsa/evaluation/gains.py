"""The change in AP50 from each class's baseline to the final model, with its confidence interval."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from yolonsa.constants import IGNORE
from yolonsa.evaluation.intervals import Interval, compute_paired_difference
from yolonsa.evaluation.scorer import Evaluation


@dataclass(frozen=True)
class Gain:
    """The change in target AP50 of the classes that share a baseline.

    Attributes:
        baseline: The name of the stage that the change counts from.
        before: Its AP50 by class name, in percent.
        after: The last stage's AP50 of the same classes.
        interval: The change of the class mean, with its 95% paired bootstrap interval over the val images.
    """

    baseline: str
    before: dict[str, float]
    after: dict[str, float]
    interval: Interval

    @property
    def means(self) -> tuple[float, float]:
        """The class means of `before` and `after`."""
        return fmean(self.before.values()), fmean(self.after.values())

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        return cls(values["baseline"], values["before"], values["after"], Interval(**values["interval"]))


def compute_gains(baselines: dict[str, Evaluation], final: Evaluation) -> list[Gain]:
    """Compare each class of `final` with the first of `baselines` that is scored on it.

    Args:
        baselines: Evaluations by stage name, in order of priority.
        final: The last stage's evaluation. An image that was unreadable in either evaluation is excluded from both.

    Returns:
        One gain for each baseline that is the first for some class.
    """
    remaining, gains = _list_labelled_classes(final), []
    for name, baseline in baselines.items():
        classes = remaining & _list_labelled_classes(baseline)
        images = {record.image for record in baseline.records} & {record.image for record in final.records}
        initial, trained = (_restrict_evaluation(evaluation, images, classes) for evaluation in (baseline, final))
        if initial.matches:
            before, after = ({key: row.ap50 for key, row in item.score.classes.items()} for item in (initial, trained))
            gains.append(Gain(name, before, after, compute_paired_difference([trained], [initial])))
            remaining -= classes
    return gains


def _list_labelled_classes(evaluation: Evaluation) -> set[int]:
    return {index for record in evaluation.records for index in record.classes.tolist()} - {IGNORE}


def _restrict_evaluation(evaluation: Evaluation, images: set[str], classes: set[int]) -> Evaluation:
    indices = [index for index, record in enumerate(evaluation.records) if classes and record.image in images]
    records = [evaluation.records[index] for index in indices]
    if classes != _list_labelled_classes(evaluation):
        records = [record.filter_by_mask(np.isin(record.classes, [IGNORE, *classes])) for record in records]
    return replace(evaluation, records=records, detections=[evaluation.detections[index] for index in indices])
