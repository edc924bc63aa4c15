"""The report of one training run, built only from the files in its directory."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from yolonsa.evaluation.error_analysis import analyse_errors
from yolonsa.evaluation.gains import Gain, compute_gains
from yolonsa.evaluation.label_free import LabelFreeEvidence
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.reporting import plots
from yolonsa.reporting.detection_examples import build_comparison_section, get_thresholds
from yolonsa.reporting.drawing import format_colour, get_class_colour
from yolonsa.reporting.error_sections import build_confusion_section, build_error_section, build_threshold_section
from yolonsa.reporting.glossary import define_loss_terms, describe_sample_sheet
from yolonsa.reporting.headline import (
    NO_LABELS_MESSAGE,
    START_STAGE_NAME,
    describe_gains,
    describe_weights,
    format_stage_caption,
)
from yolonsa.reporting.label_free import build_measurement_sections, build_photo_section, describe_detections
from yolonsa.reporting.page import MISSING, Picture, Section, Table, encode_data_uri, format_percent, write_page
from yolonsa.reporting.progress import format_duration
from yolonsa.reporting.render_advice import build_advice_section
from yolonsa.reporting.scores import build_class_section

MAX_POINTS = 150


def write_run_page(run_directory: Path) -> Path:
    """Write report.html in `run_directory`, and return its path."""
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    target, source = _parse_scores(metrics["stages"], "target"), _parse_scores(metrics["stages"], "source")
    files = {name: run_directory / "evaluations" / f"{name}.npz" for name in (START_STAGE_NAME, *target)}
    names = [name for name, file in files.items() if file.exists()]
    evaluations = {name: Evaluation.load(files[name]) for name in names[:1] + names[1:][-1:]}
    if START_STAGE_NAME in evaluations and START_STAGE_NAME not in target:
        target = {START_STAGE_NAME: evaluations[START_STAGE_NAME].score} | target

    if target:
        headline, sections = _describe_scores(metrics, target, evaluations), []
        if evaluations:
            captioned = {format_stage_caption(name): evaluation for name, evaluation in evaluations.items()}
            sections = [*_build_error_sections(metrics, target, evaluations), build_comparison_section(captioned)]
    elif metrics.get("label_free"):
        evidence = LabelFreeEvidence.from_dict(metrics["label_free"])
        headline = [describe_detections(evidence), NO_LABELS_MESSAGE]
        sections = [build_photo_section(run_directory, evidence), *build_measurement_sections(run_directory, evidence)]
    else:
        headline, sections = [NO_LABELS_MESSAGE, "Label a val split, and evaluate it with yolonsa val."], []

    shown_notes = [*headline, *metrics.get("box_conventions", [])]
    notes = [note for note in metrics["notes"] if note not in shown_notes]
    score_sections = [_build_stage_section(metrics, target, source, notes)]
    if scores := target or source:
        seed_scores = {name: [score] for name, score in scores.items()}
        best_name = START_STAGE_NAME if metrics.get("keeps_start") else list(scores)[-1]
        score_sections.append(build_class_section("target" if target else "source", seed_scores, best_name))
    sections = [*score_sections, *sections] if target else [*sections, *score_sections]
    sections += [
        _build_training_section(read_training_log(run_directory)),
        _build_sample_section(run_directory, metrics["names"]),
    ]
    title = f"{run_directory.name}: {Path(metrics['scheme']).name}, {Path(metrics['model']).name}"
    return write_page(run_directory, title, " ".join(headline), sections, metrics["drawn"])


def read_training_log(run_directory: Path) -> pd.DataFrame:
    """Read results.csv as rows of stage, step, column and value, averaged to at most `MAX_POINTS` steps a stage."""
    log = pd.read_csv(
        run_directory / "results.csv", dtype={"stage": str, "step": float}, keep_default_na=False, na_values=["", "nan"]
    )
    stages = log.groupby("stage", sort=False)["step"]
    bins = (stages.cumcount() * MAX_POINTS // stages.transform("size")).rename("bin")
    means = log.groupby(["stage", bins], sort=False).mean(numeric_only=True).reset_index("stage")
    return means.melt(["stage", "step"], var_name="column").dropna()


def _parse_scores(stages: list[dict[str, Any]], domain: str) -> dict[str, Score]:
    return {stage["name"]: Score.from_dict(stage[domain]) for stage in stages if stage[domain]}


def _describe_scores(
    metrics: dict[str, Any], target: dict[str, Score], evaluations: dict[str, Evaluation]
) -> list[str]:
    if "gains" in metrics:
        gains = list(map(Gain.from_dict, metrics["gains"]))
    else:  # format 1
        items = list(evaluations.items())
        gains = compute_gains(dict(items[:-1]), items[-1][1]) if items else []
    keeps_start, final = metrics.get("keeps_start", False), list(target.values())[-1]
    steps = {stage["name"]: stage["steps"] for stage in metrics["stages"]}
    return [
        describe_weights(target[START_STAGE_NAME] if keeps_start else final, keeps_start),
        *describe_gains(gains, final, steps, metrics["model"], keeps_start),
    ]


def _build_error_sections(
    metrics: dict[str, Any], target: dict[str, Score], evaluations: dict[str, Evaluation]
) -> list[Section]:
    """Analyse the stage that best.pt holds."""
    name = START_STAGE_NAME if metrics.get("keeps_start") else list(evaluations)[-1]
    evaluation = evaluations[name]
    score = target[name] if target[name].operating_point else evaluation.score  # format 1 stores no operating points
    analysis = analyse_errors(evaluation, get_thresholds(score, evaluation.names))
    images = [record.image for record in evaluation.records]
    source_box_counts, conventions = metrics.get("source_box_counts", {}), metrics.get("box_conventions", [])
    return [
        build_threshold_section(score, evaluation.names),
        build_error_section(analysis),
        build_confusion_section(analysis),
        build_advice_section(analysis, images, source_box_counts, conventions),
    ]


def _build_stage_section(
    metrics: dict[str, Any], target: dict[str, Score], source: dict[str, Score], notes: list[str]
) -> Section:
    trained = {stage["name"]: stage for stage in metrics["stages"]}
    rows = []
    for name in [name for name in target if name not in trained] + list(trained):
        row = [name, "", ""]
        if stage := trained.get(name):
            row = [name, f"{stage['steps']:,}", "shared" if stage["shared"] else format_duration(stage["seconds"])]
        for score in (target.get(name), source.get(name)):
            row += [format_percent(score.ap50), format_percent(score.ap50_95)] if score else [MISSING, MISSING]
        rows.append(row)
    table = Table(["stage", "steps", "time", "target AP50", "target AP50-95", "source AP50", "source AP50-95"], rows)
    text = f"Scores on the val images after each stage. The run took {format_duration(metrics['seconds'])}."
    terms = {
        "source, target": "the renders and the real photos. A score on the source does not predict one on the target",
        "AP50, AP50-95": "average precision in percent, at IoU 0.5 and averaged over IoU 0.5 to 0.95",
    } | ({START_STAGE_NAME: "the initial model, before any training"} if START_STAGE_NAME in target | source else {})
    return Section("Stages", text, notes, [table], terms=terms)


def _build_training_section(log: pd.DataFrame) -> Section:
    losses = log[log["column"].str.startswith("loss/") & (log["value"] > 0)]
    losses = losses.assign(term=losses["column"].str.removeprefix("loss/"), loss=losses["value"])
    colours = plots.create_palette(losses["term"])
    pictures = [
        plots.plot_lines(f"Losses of stage {stage}", rows[["term", "step", "loss"]], log_axes="y", colours=colours)
        for stage, rows in losses.groupby("stage", sort=False)
    ]
    if len(counts := log[log["column"] == "pseudo_labels"]):
        counts = counts.rename(columns={"value": "boxes per image"})
        pictures.append(plots.plot_lines("Pseudo-labels kept", counts[["stage", "step", "boxes per image"]]))
    return Section("Training", pictures=pictures, terms=define_loss_terms(losses["term"]))


def _build_sample_section(run_directory: Path, names: list[str]) -> Section:
    pictures = [
        Picture(file.stem, encode_data_uri("jpeg", file.read_bytes()), description=describe_sample_sheet(file.stem))
        for file in sorted(run_directory.glob("pictures/*.jpg"))
    ]
    legend = {name: format_colour(get_class_colour(index)) for index, name in enumerate(names) if pictures}
    return Section("Training samples", pictures=pictures, legend=legend)
