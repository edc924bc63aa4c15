"""The outputs of a sweep: terminal summary, CSV files and HTML report."""

import csv
import logging
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import pandas as pd

from yolonsa.escaping import escape_unprintable
from yolonsa.evaluation.intervals import Interval
from yolonsa.experiments.sweep.grid import DEFAULT, format_setting_label
from yolonsa.experiments.sweep.ranking import (
    NO_SIGNIFICANT_DIFFERENCE,
    RankingEntry,
    TrialResult,
    group_by_setting,
    load_target_evaluation,
)
from yolonsa.files import write_text
from yolonsa.reporting import plots
from yolonsa.reporting.detection_examples import build_comparison_section
from yolonsa.reporting.page import MISSING, Picture, Section, Table, format_percent, write_page
from yolonsa.reporting.progress import format_duration
from yolonsa.reporting.run_page import read_training_log
from yolonsa.reporting.scores import build_class_section

logger = logging.getLogger(__name__)

REPORT_FILES = ("results.csv", "ranking.csv", "report.html")
MAX_SERIES = 6
SIZE_KEYS = {"samples": "source images", "shots": "labelled target images"}
VERDICT_COLOURS = {
    "better": "#2f8f5b",
    "higher, in one seed only": "#9ccdb1",
    NO_SIGNIFICANT_DIFFERENCE: "#8a94a0",
    "lower, in one seed only": "#e5aaa4",
    "worse": "#c44e52",
}
METHOD_DESCRIPTION = (
    "AP50 is the mean and standard deviation over seeds, on the target val images. A difference is taken from the "
    "control over the seeds that both have. Its 95% interval combines a paired bootstrap over the images with "
    "a t interval over those seeds. With one seed it covers image sampling only."
)


def write_sweep_report(sweep_directory: Path, trial_results: list[TrialResult], ranking: list[RankingEntry]) -> None:
    """Write `REPORT_FILES` to `sweep_directory`."""
    _write_csv(sweep_directory / "results.csv", [_build_trial_row(result, sweep_directory) for result in trial_results])
    drawn = _uses_drawn_data(trial_results)
    _write_csv(
        sweep_directory / "ranking.csv", [_build_ranking_row(entry) | {"drawn_data": drawn} for entry in ranking]
    )

    settings = group_by_setting(trial_results)
    table, notes = _build_ranking_table(ranking), _collect_data_notes(trial_results)
    sections = [Section("Ranking", METHOD_DESCRIPTION, notes, [table], _plot_ranking(ranking, settings))]
    best = [entry.label for entry in ranking if entry.ap50 is not None][:MAX_SERIES]
    if best:
        scores = {
            label: [score for result in settings[label].values() if (score := result.get_score("target"))]
            for label in best
        }
        sections += [build_class_section("target", scores, best[0]), _build_example_section(ranking, settings)]
    finished = [entry.label for entry in ranking if entry.seeds][:MAX_SERIES]
    sections += [
        _build_loss_section({label: settings[label] for label in finished}),
        _build_trial_section(trial_results, sweep_directory),
    ]
    write_page(sweep_directory, sweep_directory.name, _format_summary(ranking, trial_results), sections, drawn)


def log_ranking(trial_results: list[TrialResult], ranking: list[RankingEntry]) -> None:
    """Log the notes on the data, the ranking table and a one-line summary."""
    for note in _collect_data_notes(trial_results):
        logger.info("%s", escape_unprintable(note))
    logger.info("")
    _build_ranking_table(ranking).log()
    prefix = "On drawn data: " if _uses_drawn_data(trial_results) else ""
    logger.info("%s%s", prefix, escape_unprintable(_format_summary(ranking, trial_results)))


def _uses_drawn_data(trial_results: list[TrialResult]) -> bool:
    return any(result.run and result.run.drawn for result in trial_results)


def _collect_data_notes(trial_results: list[TrialResult]) -> list[str]:
    """Return the runs' distinct notes, except those about one run's score, which its report shows."""
    notes = (note for result in trial_results if result.run for note in result.run.notes)
    return list(dict.fromkeys(note for note in notes if "AP50" not in note))


def _format_summary(ranking: list[RankingEntry], trial_results: list[TrialResult]) -> str:
    best, failed = ranking[0], sum(result.run is None for result in trial_results)
    failures = f" {failed} of {len(trial_results)} trials failed." if failed else ""
    if best.ap50 is None:
        return f"No finished trial has labelled target val images, so there is no ranking.{failures}"
    scores = [score for result in trial_results if (score := result.get_score("target"))]
    metrics = " or ".join(dict.fromkeys(score.metric for score in scores))
    summary = f"{best.label} has the highest target AP50, {best.ap50:.1f} ({metrics})."
    if best.difference:
        summary += f" Against {best.difference.control}: {best.verdict}."
    elif ties := [
        entry.label
        for entry in ranking
        if entry.verdict == NO_SIGNIFICANT_DIFFERENCE and entry.difference and entry.difference.control == best.label
    ]:
        summary += f" It {NO_SIGNIFICANT_DIFFERENCE} from {', '.join(ties)}."
    return summary + failures


def _build_ranking_table(ranking: list[RankingEntry]) -> Table:
    rows = []
    for entry in ranking:
        ap50 = format_percent(entry.ap50) + ("" if entry.spread is None else f" ± {entry.spread:.1f}")
        comparison_columns = [MISSING, MISSING]
        if entry.difference:
            difference = entry.difference.widest_interval
            control_words = [word for word in entry.difference.control.split() if word not in entry.label.split()]
            comparison_columns = [
                " ".join(control_words) or DEFAULT,
                f"{difference.mean:+.1f} ({difference.low:+.1f} to {difference.high:+.1f})",
            ]
        rows.append([entry.label, str(entry.seeds), ap50, *comparison_columns, entry.verdict])
    return Table(["setting", "seeds", "AP50", "against", "difference (95%)", "verdict"], rows, text_columns=(0, 3, 5))


def _plot_ranking(ranking: list[RankingEntry], settings: dict[str, dict[int, TrialResult]]) -> list[Picture]:
    trial_scores = [
        (result.trial, score.ap50)
        for entry in ranking
        for result in settings[entry.label].values()
        if (score := result.get_score("target"))
    ]
    if not trial_scores:
        return []
    frame = pd.DataFrame(
        [("", trial.label, ap50) for trial, ap50 in trial_scores], columns=["series", "setting", "AP50"]
    )
    pictures = [plots.plot_bars("AP50: mean and range over seeds", frame)]
    differences = [
        (entry.verdict, entry.label, difference.mean, difference.low, difference.high)
        for entry in ranking
        if entry.difference and (difference := entry.difference.widest_interval)
    ]
    if differences:
        frame = pd.DataFrame(differences, columns=["verdict", "setting", "AP50 minus its control's", "low", "high"])
        pictures.append(plots.plot_intervals("Difference from the control (95%)", frame, VERDICT_COLOURS))
    for key, axis_label in SIZE_KEYS.items():
        size_rows = [
            (format_setting_label({other: value for other, value in trial.setting.items() if other != key}), size, ap50)
            for trial, ap50 in trial_scores
            if key in trial.setting and (size := getattr(trial.config, key)) is not None
        ]
        if size_rows:
            frame = pd.DataFrame(size_rows, columns=["setting", axis_label, "AP50"])
            log = "x" if frame[axis_label].min() > 0 else ""
            pictures.append(plots.plot_lines(f"AP50 against {key}", frame, log_axes=log, show_markers=True))
    return pictures


def _build_example_section(ranking: list[RankingEntry], settings: dict[str, dict[int, TrialResult]]) -> Section:
    """Show detections of the best setting that has a control, next to those of the control."""
    entry = next((candidate for candidate in ranking if candidate.difference), ranking[0])
    labels = [entry.difference.control, entry.label] if entry.difference else [entry.label]
    seed = min(set.intersection(*(set(settings[label]) for label in labels)))
    views = {f"{label} seed={seed}": load_target_evaluation(settings[label][seed]) for label in labels}
    section = build_comparison_section(views)
    return replace(section, title="Comparison with the control") if entry.difference else section


def _build_loss_section(settings: dict[str, dict[int, TrialResult]]) -> Section:
    totals = []
    for label, seeds in settings.items():
        log = read_training_log(seeds[min(seeds)].folder)
        total = log[log["column"].str.startswith("loss/")].groupby(["stage", "step"], sort=False)["value"].sum()
        totals.append(total[total > 0].rename("loss").reset_index().assign(setting=label))
    if not totals:
        return Section("Training")
    colours = plots.create_palette(settings)
    pictures = [
        plots.plot_lines(
            f"Total loss of stage {stage}", rows[["setting", "step", "loss"]], log_axes="y", colours=colours
        )
        for stage, rows in pd.concat(totals, ignore_index=True).groupby("stage", sort=False)
    ]
    text = "The first seed of the top-ranked settings. Settings that share a stage have the same curve."
    return Section("Training", text, pictures=pictures)


def _build_trial_section(trial_results: list[TrialResult], sweep_directory: Path) -> Section:
    rows = []
    for result in trial_results:
        target, source = result.get_score("target"), result.get_score("source")
        scores = [target.ap50, target.ap50_95] if target else [None, None]
        rows.append(
            [
                result.trial.label,
                str(result.trial.config.seed),
                *map(format_percent, [*scores, source.ap50 if source else None]),
                format_duration(result.run.seconds) if result.run else "failed",
                result.error or result.folder.relative_to(sweep_directory).as_posix(),
            ]
        )
    table = Table(["setting", "seed", "AP50", "AP50-95", "source AP50", "time", "directory"], rows, text_columns=(0, 6))
    return Section("Trials", "Each run directory contains the trial's weights and report.", tables=[table])


def _build_trial_row(result: TrialResult, sweep_directory: Path) -> dict[str, Any]:
    target, source, run = result.get_score("target"), result.get_score("source"), result.run
    return {
        **result.trial.setting,
        "seed": result.trial.config.seed,
        "ap50": target and target.ap50,
        "ap50_95": target and target.ap50_95,
        "source_ap50": source and source.ap50,
        "seconds": run and run.seconds,
        "drawn_data": run and run.drawn,
        "folder": result.folder.relative_to(sweep_directory).as_posix(),
        "error": result.error,
    } | {f"ap50/{name}": row.ap50 for name, row in (target.classes if target else {}).items()}


def _build_ranking_row(entry: RankingEntry) -> dict[str, Any]:
    def get_bounds(name: str, interval: Interval | None) -> dict[str, Any]:
        return {f"{name}_low": interval and interval.low, f"{name}_high": interval and interval.high}

    difference = entry.difference
    row = {key: value for key, value in vars(entry).items() if key != "difference"}
    row |= {"control": difference and difference.control, "difference": difference and difference.images.mean}
    return (
        row
        | get_bounds("images", difference.images if difference else None)
        | get_bounds("overall", difference.overall if difference else None)
    )


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(text := StringIO(), list(dict.fromkeys(key for row in rows for key in row)))
    writer.writerow({key: _escape_csv_value(key) for key in writer.fieldnames})
    writer.writerows({key: _escape_csv_value(value) for key, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def _escape_csv_value(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe, and round floats."""
    if isinstance(value, str):
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + escape_unprintable(value)
    return round(value, 3) if isinstance(value, float) else value
