"""The interface between the planner and stage runner, and each value of a stage's `trains`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from yolonsa.detectors.protocol import Detector
from yolonsa.engine.labellers.protocol import Labeller, PseudoLabels
from yolonsa.engine.pipeline.results import StageResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.engine.training.trainer import TrainerCallback
from yolonsa.schemes import Stage

INFERENCE_TIME_FRACTION = 0.3  # of the training time for one image


@dataclass(frozen=True)
class StagePlan:
    """A stage with `steps` set.

    Attributes:
        stage: The stage.
        seconds: Its estimated duration, if it was measured.
        scalable_seconds: The part of `seconds` for steps whose count follows from `time=`.
        report_seconds: The estimated duration of the evidence and the report, if this is the last stage.
    """

    stage: Stage
    seconds: float | None
    scalable_seconds: float = 0.0
    report_seconds: float = 0.0

    @property
    def fixed_seconds(self) -> float:
        """The estimated time that does not change with the number of steps."""
        return (self.seconds or 0) - self.scalable_seconds + self.report_seconds


@dataclass(frozen=True)
class StageCost:
    """Measured seconds: for one step, for one image in inference, and once for decoding, scoring and saving.

    `decode_seconds` is the part of `overhead_seconds` that is spent between the steps.
    """

    step_seconds: float
    image_seconds: float
    overhead_seconds: float
    decode_seconds: float = 0.0


@dataclass(frozen=True)
class StageOutput:
    """What training a stage produces: the state for later stages, its scores, rows of results.csv, and notes."""

    state: dict[str, Any]
    result: StageResult
    rows: list[dict[str, Any]]
    notes: list[str]


@dataclass
class PipelineState:
    """What passes between stages: the latest detector, and the latest labeller with its labels.

    `callbacks` are added to the trainer of each detector stage.
    """

    detector: Detector
    labelling: tuple[Labeller, PseudoLabels] | None = None
    callbacks: Sequence[TrainerCallback] = ()


class StageKind(ABC):
    """Plans and trains one stage. Every process constructs it, so the constructor must be cheap."""

    fills_budget: ClassVar[bool]  # whether the stage takes its whole share of `time=`, in proportion to its steps

    def __init__(self, stage: Stage, context: RunContext) -> None:
        self.stage, self.context = stage, context

    @staticmethod
    @abstractmethod
    def select_used_keys(stage: Stage) -> set[str]:
        """Return the keys of `stage` that can affect its result, apart from its length."""

    @staticmethod
    @abstractmethod
    def validate_device_count(stage: Stage, device_count: int) -> None:
        """Raise `YolonsaError` if `stage` cannot train on `device_count` devices."""

    def measure_cost(self, measured_costs: dict[str, StageCost]) -> StageCost | None:
        """Time the stage before the budget is divided, or return None to skip that.

        Args:
            measured_costs: A cache shared by the stages of the run, under keys that this method chooses.
        """
        return None

    @abstractmethod
    def create_plan(
        self, budget_seconds: float | None, cost: StageCost | None, refinement_image_seconds: float
    ) -> StagePlan:
        """Fix the stage's length.

        Args:
            budget_seconds: The stage's share of `time=`, or None if its length does not come from the budget.
            cost: The result of `measure_cost`.
            refinement_image_seconds: `StageCost.image_seconds`, summed over the stages with `labels: both`.
        """

    def describe_plan(self) -> list[str]:
        """Return lines that the plan prints below its table."""
        return []

    @abstractmethod
    def count_epochs(self) -> float:
        """Return the planned length in epochs."""

    @abstractmethod
    def train(self, state: PipelineState, directory: StageDirectory, emit_event: EventEmitter) -> StageOutput | None:
        """Train the planned stage, from the checkpoint in `directory` if there is one. Every process calls this.

        Returns:
            The output in the main process, and None in the others.
        """

    @abstractmethod
    def apply_output(self, state: PipelineState, stored_state: dict[str, Any]) -> None:
        """Update `state` from `StageOutput.state`, which this run or another may have stored."""

    def save_weights(self, state: PipelineState, path: Path) -> None:  # noqa: B027
        """Write the stage's weights file, if it has one, after `apply_output`."""

    def is_output_compatible(self, stored_state: dict[str, Any], weights_path: Path) -> bool:
        """Return whether `apply_output` reads `stored_state` as the other algorithm version that stored it did.

        Args:
            stored_state: That version's `StageOutput.state`.
            weights_path: The file that its `save_weights` wrote.
        """
        return True
