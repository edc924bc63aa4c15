"""The per-class section of a report, which compares the stages of a run or the settings of a sweep."""

import numpy as np
import pandas as pd

from yolonsa.evaluation.scorer import RECALLS, Score
from yolonsa.reporting import plots
from yolonsa.reporting.page import Picture, Section, Table, format_percent

MAX_PLOTTED_CLASSES = 10


def build_class_section(domain: str, scores: dict[str, list[Score]], best_label: str) -> Section:
    """Build the table of AP50 by class, and the precision-recall plots.

    Args:
        domain: "source" or "target".
        scores: One score for each seed, by stage or setting.
        best_label: The key of `scores` whose per-class curves are plotted.

    Returns:
        The section.
    """
    frame = pd.DataFrame(
        [
            (label, name, row.ap50, row.boxes, row.precision)
            for label, seed_scores in scores.items()
            for score in seed_scores
            for name, row in score.classes.items()
        ],
        columns=["label", "name", "AP50", "boxes", "precision"],
    )
    if frame.empty:
        return Section("Classes", f"The {domain} val images have no ground truth box.")
    box_counts = frame.groupby("name", sort=False)["boxes"].max()
    means = frame.groupby(["name", "label"])["AP50"].mean().to_dict()
    rows = [
        [name, f"{count:,}", *(format_percent(means.get((name, label))) for label in scores)]
        for name, count in box_counts.items()
    ]
    plotted = frame[frame["name"].isin(box_counts.nlargest(MAX_PLOTTED_CLASSES).index)]
    class_description = (
        f"the {MAX_PLOTTED_CLASSES} most frequent classes" if len(box_counts) > MAX_PLOTTED_CLASSES else "each class"
    )
    pictures = [
        plots.plot_bars(f"AP50 of {class_description}", plotted[["label", "name", "AP50"]]),
        _plot_precision_recall("Precision-recall, class mean", frame, "label"),
    ]
    if len(box_counts) > 1:
        pictures.append(
            _plot_precision_recall(
                f"Precision-recall by class: {best_label}", plotted[plotted["label"] == best_label], "name"
            )
        )
    table = Table(["class", "boxes", *scores], rows)
    return Section(
        "Classes" if domain == "target" else "Classes, on the source",
        f"AP50 of each class that has a box in the {domain} val images. Curves are at IoU 0.5.",
        tables=[table],
        pictures=pictures,
    )


def _plot_precision_recall(caption: str, frame: pd.DataFrame, group_column: str) -> Picture:
    curves = [
        pd.DataFrame({group_column: label, "recall, %": 100 * RECALLS, "precision, %": np.mean(list(rows), 0)})
        for label, rows in frame.groupby(group_column, sort=False)["precision"]
    ]
    return plots.plot_lines(caption, pd.concat(curves, ignore_index=True), y_max=102)
