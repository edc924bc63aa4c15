"""The class that implements each value of a stage's `trains`."""

from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages.detector import DetectorStage
from yolonsa.engine.pipeline.stages.labeller import LabellerStage
from yolonsa.engine.pipeline.stages.protocol import StageKind
from yolonsa.schemes import Stage

STAGE_KINDS: dict[str, type[StageKind]] = {"detector": DetectorStage, "labeller": LabellerStage}


def create_stage_kind(stage: Stage, context: RunContext) -> StageKind:
    """Return the object that plans and trains `stage`."""
    return STAGE_KINDS[stage.trains](stage, context)


def validate_stages(stages: list[Stage], device_count: int) -> None:
    """Raise `YolonsaError` if one of `stages` cannot train on `device_count` devices."""
    for stage in stages:
        STAGE_KINDS[stage.trains].validate_device_count(stage, device_count)
