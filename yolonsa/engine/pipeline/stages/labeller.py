"""Stages with `trains: labeller`."""

import time
from typing import Any, override

from yolonsa.datasets.io.damage import collect_damaged_images
from yolonsa.datasets.io.tiles import get_file_path
from yolonsa.engine.labellers.ensemble import EnsembleLabeller
from yolonsa.engine.labellers.protocol import DAMAGED_IMAGES_KEY, Labeller, PseudoLabels
from yolonsa.engine.pipeline.results import StageResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages.protocol import PipelineState, StageCost, StageKind, StageOutput, StagePlan
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Stage


class LabellerStage(StageKind):
    """Runs a labeller, and passes its labels to the later stages."""

    fills_budget = False

    def __init__(self, stage: Stage, context: RunContext) -> None:
        super().__init__(stage, context)
        self.labeller: Labeller = EnsembleLabeller(stage, context.labeller_context)

    @staticmethod
    @override
    def select_used_keys(stage: Stage) -> set[str]:
        return stage.labeller_keys

    @staticmethod
    @override
    def validate_device_count(stage: Stage, device_count: int) -> None:
        """Accept any count, because a labeller's head trains on one device."""

    @override
    def create_plan(
        self, budget_seconds: float | None, cost: StageCost | None, refinement_image_seconds: float
    ) -> StagePlan:
        return StagePlan(*self.labeller.plan_stage(budget_seconds, refinement_image_seconds))

    @override
    def describe_plan(self) -> list[str]:
        return self.labeller.describe_plan()

    @override
    def count_epochs(self) -> float:
        return self.labeller.count_epochs()

    @override
    def train(self, state: PipelineState, directory: StageDirectory, emit_event: EventEmitter) -> StageOutput | None:
        distributed, start_time = self.context.distributed, time.monotonic()
        with collect_damaged_images() as damaged:
            labelling = self.labeller.label_images(directory, emit_event)
        damaged = distributed.merge_dictionaries(damaged)
        if damaged and damaged.keys() >= set(map(get_file_path, labelling.labels.images)):
            raise YolonsaError(f"No image to label is readable. {min(damaged.values())}")
        if not distributed.is_main_process:
            return None
        stored_state = labelling.labels.state_dict() | {DAMAGED_IMAGES_KEY: sorted(damaged)}
        result = StageResult(self.stage.name, labelling.steps, time.monotonic() - start_time)
        return StageOutput(stored_state, result, labelling.rows, labelling.notes)

    @override
    def apply_output(self, state: PipelineState, stored_state: dict[str, Any]) -> None:
        state.labelling = (self.labeller, PseudoLabels.from_state_dict(stored_state))
