"""The events of a training run. They are plain data, so that rank 0 can send them to the calling process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolonsa.engine.training.events import EventEmitter, StepEvent

if TYPE_CHECKING:
    from yolonsa.engine.pipeline.results import StageResult, TrainResult


@dataclass(frozen=True, slots=True)
class StageEvent:
    """A stage's length. `epochs` counts passes over its first stream, and may be fractional."""

    name: str
    steps: int
    epochs: float


@dataclass(frozen=True, slots=True)
class RunEvent:
    """A planned run. `config` holds every key of `train`, and `names` the class names."""

    output_directory: Path
    config: dict[str, Any]
    names: tuple[str, ...]
    stages: tuple[StageEvent, ...]


@dataclass(frozen=True, slots=True)
class StageEndEvent:
    """A finished stage. `weights` is None for a labeller stage."""

    result: StageResult
    weights: Path | None


class Callback:
    """Override any method, and pass an instance to `yolonsa.train(callbacks=[...])`. An exception ends the run."""

    def on_run_start(self, event: RunEvent) -> None:
        """Called once the run is planned and its directory exists.

        Args:
            event: The run's directory, keys, class names and planned stages.
        """

    def on_stage_start(self, event: StageEvent) -> None:
        """Called before each stage, also one that a resumed run has already finished.

        Args:
            event: The stage's name and length, which `time=` may have reduced since the run started.
        """

    def on_step_start(self, event: StepEvent) -> None:
        """Called before each optimiser step.

        Args:
            event: The progress so far: `step` is 0 before a stage's first step.
        """

    def on_step_end(self, event: StepEvent) -> None:
        """Called after each optimiser step.

        Args:
            event: The progress so far: `step` is 1 after a stage's first step.
        """

    def on_validation_end(self, result: StageResult) -> None:
        """Called when the initial model or a stage's weights have been scored on val labels.

        Args:
            result: The stage's `name`, and its `source`, `target` and `student` scores in percent.
        """

    def on_stage_end(self, event: StageEndEvent) -> None:
        """Called once a stage's weights and log rows are saved.

        Args:
            event: The stage's result and the path of its weights.
        """

    def on_run_end(self, result: TrainResult) -> None:
        """Called once `best.pt`, `metrics.json` and the report are saved.

        Args:
            result: What `train` returns.
        """


def create_emitter(callbacks: Sequence[Callback]) -> EventEmitter:
    """Combine callbacks into the one function that the engine calls.

    Args:
        callbacks: The receivers of every event, in call order.

    Returns:
        A function of a `Callback` method's name and its argument.
    """

    def emit_event(method_name: str, event: Any) -> None:
        for callback in callbacks:
            getattr(callback, method_name)(event)

    return emit_event
