"""The results of a finished run, as stored in metrics.json."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from yolonsa.errors import YolonsaError
from yolonsa.evaluation.gains import Gain
from yolonsa.evaluation.label_free import LabelFreeEvidence
from yolonsa.evaluation.scorer import Score
from yolonsa.files import write_text
from yolonsa.reporting.headline import START_STAGE_NAME

FORMAT = 2  # 1 lacks the operating points, and the fields of `TrainResult` that follow `stages`


@dataclass(frozen=True)
class StageResult:
    """The length and scores of one stage. A score is None if its domain has no val labels.

    Attributes:
        name: The stage's name.
        steps: The number of optimiser steps taken.
        seconds: The training time.
        shared: Whether another run of the same sweep trained the stage.
        source: The score of the stage's weights, which are the teacher's, on the source.
        target: The same on the target.
        student: The student's score on the target, in a stage where the teacher contributes to the loss.
    """

    name: str
    steps: int
    seconds: float
    shared: bool = False
    source: Score | None = None
    target: Score | None = None
    student: Score | None = None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        score_names = [name for name in ("source", "target", "student") if values.get(name)]
        scores: dict[str, Any] = {name: Score.from_dict(values[name]) for name in score_names}
        return cls(**values | scores)


@dataclass(frozen=True)
class TrainResult:
    """A finished run.

    Attributes:
        folder: The run's output directory.
        scheme: The value of `scheme=`.
        model: The value of `model=`.
        names: The class names.
        drawn: Whether the run trained and scored on the demo's drawn scenes.
        seconds: The duration, including the training time before any resume.
        notes: Messages about the data, the training and the gain.
        stages: The result of each stage, in order.
        gains: The last stage's change in target AP50, for each baseline.
        keeps_start: Whether `weights` holds the initial model, because training lost accuracy.
        box_conventions: The notes on classes whose boxes differ in size between the domains.
        source_box_counts: The source's small, medium and large training boxes, by class name.
        label_free: The evidence on a target that has no val labels.
    """

    folder: Path
    scheme: str
    model: str
    names: list[str]
    drawn: bool
    seconds: float
    notes: list[str]
    stages: list[StageResult]
    gains: list[Gain] = field(default_factory=list)
    keeps_start: bool = False
    box_conventions: list[str] = field(default_factory=list)
    source_box_counts: dict[str, list[int]] = field(default_factory=dict)
    label_free: LabelFreeEvidence | None = None

    @property
    def weights(self) -> Path:
        """The path of the final weights."""
        return self.folder / "weights" / "best.pt"

    @property
    def start(self) -> StageResult | None:
        """The initial model's scores on the classes that it knows. If there are any, it is the first of `stages`."""
        return self.stages[0] if self.stages[0].name == START_STAGE_NAME else None

    def save(self) -> None:
        """Write metrics.json atomically, which marks the run as finished."""
        values = {"format": FORMAT} | asdict(self)
        del values["folder"]
        write_text(self.folder / "metrics.json", json.dumps(values))

    @classmethod
    def load(cls, run_directory: Path | str) -> Self:
        """Read the metrics.json of a finished run."""
        path = Path(run_directory) / "metrics.json"
        if not path.is_file():
            raise YolonsaError(f"{run_directory} holds no finished run.")
        values = json.loads(path.read_bytes())
        if values.pop("format") > FORMAT:
            raise YolonsaError(f"{run_directory} was written by a newer yolonsa. Upgrade to open it.")
        values["stages"] = list(map(StageResult.from_dict, values["stages"]))
        values["gains"] = list(map(Gain.from_dict, values.get("gains", [])))
        if values.get("label_free"):
            values["label_free"] = LabelFreeEvidence.from_dict(values["label_free"])
        return cls(Path(run_directory), **values)
