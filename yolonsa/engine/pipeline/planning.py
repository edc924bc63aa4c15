"""Conversion of `epochs=` or `time=` to a step count for each stage, from measured step durations."""

import time
from dataclasses import replace
from pathlib import Path

from yolonsa.engine.pipeline.evidence.cost import estimate_evidence_seconds
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages import create_stage_kind
from yolonsa.engine.pipeline.stages.protocol import StageCost, StagePlan
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Stage

BUDGET_FRACTION = 0.96  # the remainder absorbs variation in throughput


def plan_stages(context: RunContext, start_time: float, fixed_stages: dict[str, Stage]) -> list[StagePlan]:
    """Fix the length of each stage of the run.

    Args:
        context: The run.
        start_time: The `time.monotonic()` from which `time=` counts.
        fixed_stages: The stages that another run has already planned, by name.

    Raises:
        YolonsaError: `time=` is too short for the stages.
    """
    stages, hours = context.inputs.stages, context.config.time
    costs = _measure_costs(context, [stage for stage in stages if stage.name not in fixed_stages])
    remaining_seconds = report_seconds = 0.0
    if hours:
        image_seconds = min((cost.image_seconds for cost in costs.values()), default=0)
        report_seconds = estimate_evidence_seconds(context.inputs, image_seconds)
        fixed_seconds = report_seconds + _sum_fixed_seconds(context, costs, image_seconds)
        remaining_seconds = BUDGET_FRACTION * 3600 * hours - (time.monotonic() - start_time) - fixed_seconds
        if remaining_seconds <= 0 and not all(stage.steps or stage.name in fixed_stages for stage in stages):
            required_hours = hours - remaining_seconds / 3600
            raise YolonsaError(f"time={hours} hours is spent before any training. Set it above {required_hours:.3f}.")
    refinement_image_seconds = sum(
        costs[stage.name].image_seconds for stage in stages if stage.refines_labels and stage.name in costs
    )

    plans: list[StagePlan] = []
    for index, stage in enumerate(stages):
        budgeted_stages = [later for later in stages[index:] if hours and not later.steps]
        unplanned_names = {later.name for later in budgeted_stages} - fixed_stages.keys()
        budget_seconds = None
        if stage in budgeted_stages:
            budget_seconds = remaining_seconds * stage.share / sum(later.share for later in budgeted_stages)
        kind = create_stage_kind(fixed_stages.get(stage.name, stage), context)
        # A fixed stage that does not fill its budget is measured again if later stages depend on what it leaves.
        if stage.name in fixed_stages and (kind.fills_budget or not unplanned_names):
            plan, spent_seconds = StagePlan(kind.stage, None), budget_seconds
        else:
            plan = kind.create_plan(budget_seconds, costs.get(stage.name), refinement_image_seconds)
            spent_seconds = budget_seconds if kind.fills_budget else plan.seconds
        if plan.stage.labels_with_detector and budget_seconds and plans and plans[-1].scalable_seconds:
            plans[-1] = _extend_plan(plans[-1], budget_seconds - (spent_seconds or 0))
            spent_seconds = max(budget_seconds, spent_seconds or 0)
        plans.append(plan)
        remaining_seconds -= spent_seconds or 0
        if remaining_seconds <= 0 and unplanned_names - {stage.name}:
            raise YolonsaError(f"time={hours} hours is spent by the end of stage '{stage.name}'. Increase it.")
    return [*plans[:-1], replace(plans[-1], report_seconds=report_seconds)]


def plan_shared_stages(
    context: RunContext, start_time: float, stage_keys: list[str], stage_cache_directory: Path | None
) -> list[StagePlan]:
    """Run `plan_stages` in the main process, and broadcast the result.

    Among the runs with one `stage_cache_directory`, the first to plan a stage fixes its length for all.
    """
    local_context = replace(context, distributed=replace(context.distributed, skip_collectives=True))

    def create_plans() -> list[StagePlan]:
        if not stage_cache_directory:
            return plan_stages(local_context, start_time, {})
        directories = [StageDirectory(stage_cache_directory / key) for key in stage_keys]
        stored_stages = [Stage(**values) for directory in directories if (values := directory.read_json("stage"))]
        plans = plan_stages(local_context, start_time, {stage.name: stage for stage in stored_stages})
        return [
            replace(plan, stage=Stage(**directory.write_if_absent("stage", plan.stage.model_dump())))
            for plan, directory in zip(plans, directories, strict=True)
        ]

    return context.distributed.run_and_broadcast(create_plans)


def _extend_plan(plan: StagePlan, extra_seconds: float) -> StagePlan:
    """Give `plan` the steps for `extra_seconds` more. A detector's labels are of use only once it fits its own data."""
    extra_seconds = max(0, extra_seconds)
    steps = int((plan.stage.steps or 1) * (1 + extra_seconds / plan.scalable_seconds))
    seconds, scalable_seconds = (plan.seconds or 0) + extra_seconds, plan.scalable_seconds + extra_seconds
    return StagePlan(plan.stage.model_copy(update={"steps": steps}), seconds, scalable_seconds)


def _measure_costs(context: RunContext, stages: list[Stage]) -> dict[str, StageCost]:
    """Return the costs by stage name. The stage that needs the most memory is measured first, to fail early."""
    measured_costs: dict[str, StageCost] = {}
    return {
        stage.name: cost
        for stage in sorted(stages, key=lambda stage: -len(stage.views) - stage.uses_teacher_labels)
        if (cost := create_stage_kind(stage, context).measure_cost(measured_costs))
    }


def _sum_fixed_seconds(context: RunContext, costs: dict[str, StageCost], image_seconds: float) -> float:
    """Return the time of the stages that the budget cannot scale: overheads, explicit `steps` and the baseline."""
    inputs = context.inputs
    seconds = sum(
        cost.overhead_seconds + cost.step_seconds * (stage.steps or 0)
        for stage in inputs.stages
        if (cost := costs.get(stage.name))
    )
    if inputs.baseline:
        seconds += image_seconds * sum(
            inputs.tiling.count_passes(records, domain) for domain, records in inputs.splits.val.items()
        )
    return seconds
