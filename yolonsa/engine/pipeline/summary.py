"""The plan that a run logs before training, and the scores that it logs afterwards."""

import logging
from collections.abc import Collection

from rich.table import Column, Table

from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages import create_stage_kind
from yolonsa.engine.pipeline.stages.protocol import StagePlan
from yolonsa.reporting.label_free import build_measurement_sections, describe_detections
from yolonsa.reporting.progress import format_duration
from yolonsa.terminal import format_table

logger = logging.getLogger(__name__)


def log_plan(context: RunContext, plans: list[StagePlan]) -> None:
    """Log the scheme, the model, the notes on the data, and a row for each stage."""
    inputs, config, world_size = context.inputs, context.config, context.distributed.world_size
    logger.info("Scheme %s: %s", config.scheme, inputs.scheme.description)
    initialisation = "pretrained" if inputs.pretrained else "random"
    devices = f"{context.device} and {world_size - 1} more" if world_size > 1 else context.device
    logger.info("Model %s, from %s weights, at imgsz=%d on %s.", config.model, initialisation, config.imgsz, devices)
    for note in inputs.splits.notes:
        logger.info(note)
    table = Table("stage", "trains", "images", "steps", "estimate", box=None)
    for plan in plans:
        stage = plan.stage
        images = ", ".join(f"{len(inputs.splits.streams[stream]):,} {stream}" for stream in stage.streams)
        trains = stage.trains + (f", {'+'.join(stage.freeze)} frozen" if stage.freeze else "")
        estimate = format_duration(plan.seconds) if plan.seconds else ""
        table.add_row(stage.name, trains, images, f"{stage.steps:,}", estimate)
    logger.info(format_table(table))
    for plan in plans:
        for line in create_stage_kind(plan.stage, context).describe_plan():
            logger.info(line)


def log_result(result: TrainResult, logged_notes: Collection[str]) -> None:
    """Log any label-free evidence, the scores, the notes that are not in `logged_notes`, and the output paths."""
    if evidence := result.label_free:
        logger.info("\n%s", describe_detections(evidence))
        for section in build_measurement_sections(result.folder, evidence):
            section.log()
    _log_scores(result)
    for note in result.notes:
        if note not in logged_notes:
            logger.info(note)
    logger.info("Took %s. Report: %s", format_duration(result.seconds), result.folder / "report.html")
    logger.info("Weights: %s", result.weights)


def _log_scores(result: TrainResult) -> None:
    """Log a row for each stage that has a score, then a row for each class."""
    scores = {stage.name: (stage.target, stage.source, stage.student) for stage in result.stages}
    metrics = [score.metric for row in scores.values() for score in row if score]
    if not metrics:
        return
    scope = ", on the source alone, which does not predict the target's" if result.label_free else ""
    logger.info("\n%s, in percent%s%s:", metrics[0], ", on drawn data" if result.drawn else "", scope)
    rows = {
        stage.name: {
            "steps": f"{stage.steps:,}",
            **({"target AP50": f"{stage.target.ap50:.1f}"} if stage.target else {}),
            **({"target AP50-95": f"{stage.target.ap50_95:.1f}"} if stage.target else {}),
            **({"source AP50": f"{stage.source.ap50:.1f}"} if stage.source else {}),
            **({"student AP50": f"{stage.student.ap50:.1f}"} if stage.student else {}),
        }
        for stage in result.stages
        if any(scores[stage.name])
    }
    logger.info(_format_rows("stage", rows))
    domain = "target" if result.stages[-1].target else "source"
    by_stage = {stage.name: score.classes for stage in result.stages if (score := getattr(stage, domain))}
    rows = {
        name: {stage: f"{classes[name].ap50:.1f}" if name in classes else "-" for stage, classes in by_stage.items()}
        for name in result.names
    }
    if len(rows) > 1:
        logger.info("\n%s", _format_rows(f"{domain} AP50", rows))


def _format_rows(title: str, rows: dict[str, dict[str, str]]) -> str:
    columns = dict.fromkeys(column for cells in reversed(rows.values()) for column in cells)
    table = Table(title, *(Column(column, justify="right") for column in columns), box=None)
    for name, cells in rows.items():
        table.add_row(name, *(cells.get(column, "-") for column in columns))
    return format_table(table)
