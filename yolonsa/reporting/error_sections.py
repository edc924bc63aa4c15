"""The sections on the delivered model's target val errors: thresholds, error types and the confusion matrix."""

import numpy as np
import pandas as pd

from yolonsa.evaluation.error_analysis import SIZE_BOUNDS, SIZE_NAMES, ErrorAnalysis, Outcome
from yolonsa.evaluation.scorer import Score
from yolonsa.evaluation.thresholds import MIN_CLASS_BOXES
from yolonsa.reporting.page import MISSING, Section, Table, format_percent

MAX_MATRIX_CLASSES = 20
ERROR_DEFINITIONS = {
    Outcome.MISSED: "an object without a detection, not even one of the wrong class or with a poor box",
    Outcome.BACKGROUND: "a detection that is none of the following, so on no labelled object of its class",
    Outcome.WRONG_CLASS: "a detection on an object of another class, at IoU 0.5 or more",
    Outcome.DUPLICATE: "a further detection of a detected object",
    Outcome.POOR_BOX: "a detection on an object of its class, at IoU 0.1 to 0.5",
}
SIZE_DEFINITION = (
    f"the square root of a box's share of the image area is under {SIZE_BOUNDS[0]:.0%}, between, "
    f"or over {SIZE_BOUNDS[1]:.0%}: {640 * SIZE_BOUNDS[0]:.0f} and {640 * SIZE_BOUNDS[1]:.0f} pixels of 640 x 640"
)


def build_threshold_section(score: Score, names: list[str]) -> Section:
    """Build the table of suggested thresholds from `score`, the target score of best.pt, for the classes `names`."""
    thresholds = score.suggest_thresholds(names)
    if not thresholds:
        return Section("Thresholds", "No detection is correct, so no threshold is suggested.")
    box_count = sum(row.boxes for row in score.classes.values())
    points = [
        ("all, each at its own conf", box_count, score.operating_point),
        ("all, at one conf", box_count, score.shared_operating_point),
    ] * (len(score.classes) > 1)
    points += [(name, row.boxes, row.operating_point) for name, row in score.classes.items()]
    rows = [
        [name, f"{count:,}", f"{point.conf:.3f}" if point.conf else MISSING]
        + [format_percent(value) for value in (point.precision, point.recall, point.f1)]
        for name, count, point in points
        if point
    ]
    rows += [[name, "0", f"{thresholds[name]:.3f}", *[MISSING] * 3] for name in names if name not in score.classes]
    text = (
        "The conf that maximises best.pt's F1 at IoU 0.5, and the percentages there. These are optimistic, because the "
        "same val images select the thresholds."
    )
    if len(names) > 1:
        text += f" 'all' is the class mean. A class with under {MIN_CLASS_BOXES} boxes takes the shared conf."
    return Section("Thresholds", text, tables=[Table(["class", "boxes", "conf", "precision", "recall", "F1"], rows)])


def build_error_section(analysis: ErrorAnalysis) -> Section:
    """Build the tables of error types by class and by size, and the confusion matrix."""
    tables = [_build_error_table(analysis, "size", list(SIZE_NAMES))]
    if len(analysis.names) > 1:
        tables.append(_build_error_table(analysis, "class", analysis.names))
    terms = {outcome.label: text for outcome, text in ERROR_DEFINITIONS.items()}
    terms[", ".join(SIZE_NAMES)] = SIZE_DEFINITION
    text = "The errors of best.pt at those thresholds. A false detection counts under its own class and size."
    return Section("Errors", text, tables=tables, terms=terms)


def _build_error_table(analysis: ErrorAnalysis, column: str, row_names: list[str]) -> Table:
    def count_rows(frame: pd.DataFrame) -> np.ndarray:
        return np.bincount(frame[column], minlength=len(row_names))

    objects, errors = analysis.objects, analysis.errors
    frames = [objects, objects[objects["outcome"] == Outcome.CORRECT]]
    frames += [errors[errors["outcome"] == outcome] for outcome in ERROR_DEFINITIONS]
    counts = np.column_stack([count_rows(frame) for frame in frames])
    shades = np.pad(counts[:, 2:] / max(1, counts[:, 2:].max()), ((0, 1), (3, 0)))
    named_counts = zip([*row_names, "all"], [*counts, counts.sum(0)], strict=True)
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in named_counts]
    columns = [column, "objects", "correct", *(outcome.label for outcome in ERROR_DEFINITIONS)]
    return Table(columns, rows, shades=shades.tolist())


def build_confusion_section(analysis: ErrorAnalysis) -> Section:
    """Build the confusion matrix. Beyond `MAX_MATRIX_CLASSES`, the least frequent classes share a row and a column."""
    matrix = analysis.compute_confusion_matrix()
    kept = np.sort(np.argsort(-matrix[:-1].sum(1), kind="stable")[:MAX_MATRIX_CLASSES])
    names = [analysis.names[index] for index in kept]
    names += ["(other classes)"] * (len(kept) < len(analysis.names))
    groups = np.append(np.full(len(analysis.names), len(kept)), len(names))
    groups[kept] = range(len(kept))
    membership = np.eye(len(names) + 1, dtype=int)[groups]
    matrix = membership.T @ matrix @ membership
    rows = [
        [name, *(f"{count:,}" if count else "" for count in row)]
        for name, row in zip([*names, "(unmatched)"], matrix, strict=True)
    ]
    shades = np.pad(matrix / np.maximum(matrix.sum(1, keepdims=True), 1), ((0, 0), (1, 0)))
    text = (
        "Rows are true classes and columns predicted ones, at IoU 0.5. Each object is counted once, so the last row "
        "includes duplicates, poor boxes and further classes on one object. "
        "Shading is the share of the row."
    )
    table = Table(["true \\ predicted", *names, "(not detected)"], rows, shades=shades.tolist())
    return Section("Confusion matrix", text, tables=[table])
