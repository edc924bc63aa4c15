"""The evidence from target val labels: the gain, whether to deliver the initial model, and the box conventions."""

from dataclasses import replace

from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.evaluation.error_analysis import count_boxes_by_size
from yolonsa.evaluation.gains import compute_gains
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.headline import START_STAGE_NAME, describe_gains
from yolonsa.reporting.render_advice import describe_box_conventions


def add_labelled_evidence(result: TrainResult, inputs: RunInputs, may_keep_start: bool) -> TrainResult:
    """Compare the last stage of `result`, which has a target score, with each class's baseline.

    `start` is the baseline of the classes that the initial model knows. That of the others is the first stage, if it
    trained on the source alone.

    Args:
        result: The finished stages.
        inputs: The run's inputs.
        may_keep_start: Whether a significant loss against `start` sets `keeps_start`.

    Returns:
        `result` with its evidence, and with notes that state it.
    """
    last = result.stages[-1]
    assert last.target
    source_stage = None if inputs.stages[0].uses_target else result.stages[-len(inputs.stages)]
    baselines = {stage.name: stage.target for stage in (result.start, source_stage) if stage and stage.target}
    evaluations = {
        name: Evaluation.load(result.folder / "evaluations" / f"{name}.npz") for name in {*baselines, last.name}
    }
    gains = compute_gains({name: evaluations[name] for name in baselines if name != last.name}, evaluations[last.name])
    knows_all_classes = bool(inputs.baseline and inputs.baseline.knows_all_classes)
    is_worse = any(gain.baseline == START_STAGE_NAME and gain.interval.high < 0 for gain in gains)
    keeps_start = may_keep_start and knows_all_classes and is_worse
    conventions = []
    if baselines:
        name, score = list(baselines.items())[-1]  # it has the source's convention, if any stage has
        conventions = describe_box_conventions(name, evaluations[name], score)
    steps = {stage.name: stage.steps for stage in result.stages}
    # Sizes are fractions of an image, which are not comparable between tiles and whole photos.
    source_records = None if inputs.tiling.tile else inputs.splits.streams.get("source")
    return replace(
        result,
        notes=[*result.notes, *conventions, *describe_gains(gains, last.target, steps, result.model, keeps_start)],
        gains=gains,
        keeps_start=keeps_start,
        box_conventions=conventions,
        source_box_counts=count_boxes_by_size(source_records, result.names) if source_records else {},
    )
