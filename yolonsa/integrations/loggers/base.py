"""The conversion of training events to named scalars, which every experiment logger shares."""

import csv
import os
import uuid
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from yolonsa.engine.pipeline.events import Callback, RunEvent, StageEndEvent
from yolonsa.engine.training.events import StepEvent
from yolonsa.files import write_text

if TYPE_CHECKING:
    from yolonsa.engine.pipeline.results import StageResult, TrainResult

DEFAULT_PROJECT_NAME = "yolonsa"
RUN_ID_FILE = ".run_id"


def collect_scores(result: StageResult) -> dict[str, float]:
    """Return a stage's scores in percent, under names such as `target/ap50`."""
    scores = {"source": result.source, "target": result.target, "student": result.student}
    return {
        f"{role}/{metric}": getattr(score, metric)
        for role, score in scores.items()
        if score
        for metric in ("ap50", "ap50_95")
    }


class ExperimentLogger(Callback, ABC):
    """Logs each row of `results.csv` and each score. It is a context manager that spans the run.

    A stage's scores are logged at its last step, and those of `best.pt` again as the stage `best`, at step 0.
    """

    dependencies: tuple[str, ...] = ()  # the extra's other packages

    def __init__(self, run: RunEvent) -> None:
        self.run = run
        self.exit_stack = ExitStack()

    @abstractmethod
    def open_sink(self) -> None:
        """Start or resume the library's run, and register its cleanup with `exit_stack`."""

    @abstractmethod
    def log_scalars(self, stage_name: str, step: int, scalars: dict[str, float]) -> None:
        """Write `scalars` at `step`, which counts from the start of the stage."""

    def load_or_create_run_id(self) -> str:
        """Return the identifier by which a resumed run finds its logs. It is stored in the run directory."""
        path = self.run.output_directory / RUN_ID_FILE
        if not path.exists():
            write_text(path, uuid.uuid4().hex)
        return path.read_text(encoding="utf-8")

    def set_default_environment(self, name: str, value: str) -> None:
        """Set the environment variable `name` until the logger closes, unless the user has set it."""
        if name not in os.environ:
            os.environ[name] = value
            self.exit_stack.callback(os.environ.pop, name, None)

    def __enter__(self) -> Self:
        with ExitStack() as self.exit_stack:
            self.open_sink()
            self.exit_stack = self.exit_stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self.exit_stack.__exit__(*exception_info)

    def on_step_end(self, event: StepEvent) -> None:
        """Log the row that the step completed, if any."""
        if event.metrics:
            self.log_scalars(event.stage, event.step, event.metrics)

    def on_validation_end(self, result: StageResult) -> None:
        """Log the scores of a stage or of the initial model."""
        self.log_scalars(result.name, result.steps, collect_scores(result))

    def on_stage_end(self, event: StageEndEvent) -> None:
        """Log the rows of a stage that another trial of the sweep trained, and which therefore has no step events."""
        if event.result.shared:
            with (self.run.output_directory / "results.csv").open(encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    if row.pop("stage") == event.result.name:
                        step = int(row.pop("step"))
                        self.log_scalars(event.result.name, step, {name: float(row[name]) for name in row if row[name]})

    def on_run_end(self, result: TrainResult) -> None:
        """Log the last stage's scores under a name that does not depend on the scheme."""
        if scores := collect_scores(result.stages[-1]):
            self.log_scalars("best", 0, scores)
