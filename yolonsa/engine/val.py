"""`yolonsa val`: evaluate weights or an export on both domains."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from yolonsa.class_names import MERGED_CLASS_NAME, normalise_name
from yolonsa.config import ValConfig
from yolonsa.constants import IGNORE
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.selection import select_scored_records
from yolonsa.engine.inference.backends import load_backend
from yolonsa.engine.inference.class_filter import (
    filter_classes,
    find_class_index,
    resolve_thresholds,
    validate_thresholds,
)
from yolonsa.engine.inference.predictor import InferenceBackend, evaluate_backend
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.evaluation.thresholds import OperatingPoint, average_operating_points, compute_operating_point
from yolonsa.terminal import format_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValResult:
    """The result of `val`.

    Attributes:
        source: The score on the source domain, or None if it has no labelled val image.
        target: The same for the target domain.
        drawn: Whether the data file sets `drawn: true`.
        notes: The messages from loading the datasets.
    """

    source: Score | None
    target: Score | None
    drawn: bool
    notes: list[str]


def val(config: ValConfig) -> ValResult:
    """Evaluate `config.model` on `config.split` of each domain, and log a table for each."""
    backend = load_backend(config)
    names, thresholds = backend.names, None
    if config.conf is not None:
        thresholds = resolve_thresholds(config.conf, names, backend.thresholds)
        validate_thresholds(thresholds, backend)
    elif backend.embedded_conf and (embedded_conf := max(backend.embedded_conf)):
        logger.info("This export embeds a threshold of up to %s. AP counts only the detections over it.", embedded_conf)
    if thresholds or config.classes:
        backend = filter_classes(backend, thresholds or [0] * len(names), config.classes)
    data = load_data(config.data, config.target, config.root, names)
    if config.single_cls and not config.classes:  # every class of the data counts, whether or not the model has it
        data_names = [name for domain in data.domains for name in domain.reader.default_names]
        data = load_data(config.data, config.target, config.root, [*dict.fromkeys(map(normalise_name, data_names))])
    if config.single_cls:
        backend, thresholds = _merge_backend_classes(backend), thresholds and [min(thresholds)]
    splits = select_scored_records(data, config.split)
    for note in splits.notes:
        logger.info(note)
    scores = {}
    for domain, records in splits.val.items():
        if config.classes:
            indices = [IGNORE, *(find_class_index(key, names) for key in config.classes)]
            records = [record.filter_by_mask(np.isin(record.classes, indices)) for record in records]
        if config.single_cls:
            records = list(map(_merge_record_classes, records))
        if any((record.classes >= 0).any() for record in records):
            evaluation = evaluate_backend(
                backend.select_domain(domain), records, config.metric, config.batch, config.iou, config.max_det
            )
            scores[domain] = _score_at_thresholds(evaluation, thresholds) if thresholds else evaluation.score
            _log_score(domain, scores[domain], data.drawn)
        elif records:
            logger.warning("The %s val split has no box of the model's classes, and is not evaluated.", domain)
    if not scores:
        raise YolonsaError(
            "No val image has a labelled box of the model's classes. Pass data= with a labelled val split."
        )
    return ValResult(scores.get("source"), scores.get("target"), data.drawn, splits.notes)


def _merge_backend_classes(backend: InferenceBackend) -> InferenceBackend:
    def compute_candidates(images: torch.Tensor) -> torch.Tensor:
        candidates = backend.candidates(images)
        return torch.cat([candidates[:, :4], candidates[:, 4:].amax(1, keepdim=True)], 1)

    # Final detections of different classes may overlap, so NMS applies again.
    return replace(backend, names=[MERGED_CLASS_NAME], candidates=compute_candidates, embedded_conf=None)


def _merge_record_classes(record: Record) -> Record:
    classes = np.where(record.classes == IGNORE, IGNORE, 0).astype(np.int16)
    return replace(record, classes=classes, annotated=None, region_classes=None)


def _score_at_thresholds(evaluation: Evaluation, thresholds: list[float]) -> Score:
    """Return the score with its operating points at `thresholds`, one for each class, instead of the best ones."""
    points = {
        evaluation.names[index]: compute_operating_point(matches, thresholds[index])
        for index, matches in evaluation.matches.items()
    }
    classes = {name: replace(row, operating_point=points[name]) for name, row in evaluation.score.classes.items()}
    mean_point = average_operating_points(list(points.values()))
    return replace(evaluation.score, classes=classes, operating_point=mean_point, shared_operating_point=None)


def _log_score(domain: str, score: Score, drawn: bool) -> None:
    logger.info(f"\n{domain.capitalize()}: {score.images:,} images, {score.metric}{', drawn data' if drawn else ''}")
    titles = ("boxes", "AP50", "AP50-95", "precision", "recall", "F1", "at conf")
    table = Table("class", *(Column(title, justify="right") for title in titles), box=SIMPLE_HEAD, show_edge=False)

    def add_row(name: str, box_count: int, ap50: float, ap50_95: float, point: OperatingPoint | None) -> None:
        assert point
        percentages = (f"{value:.1f}" for value in (ap50, ap50_95, point.precision, point.recall, point.f1))
        table.add_row(name, f"{box_count:,}", *percentages, "by class" if point.conf is None else f"{point.conf:.3f}")

    add_row("all", sum(row.boxes for row in score.classes.values()), score.ap50, score.ap50_95, score.operating_point)
    for name, row in score.classes.items():
        add_row(name, row.boxes, row.ap50, row.ap50_95, row.operating_point)
    logger.info(format_table(table))
    if (point := score.shared_operating_point) and len(score.classes) > 1:
        logger.info(
            f"The best single threshold is conf={point.conf}: "
            f"precision {point.precision:.1f}, recall {point.recall:.1f}, F1 {point.f1:.1f}."
        )
