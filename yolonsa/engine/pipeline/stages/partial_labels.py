"""What a detector stage derives from its data: the classes to pseudo-label, and the limits on detections per image."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray

from yolonsa.adaptation.criterion import TrainingCriterion
from yolonsa.adaptation.label_completion import COMPLETION_CONF, LabelCompleter
from yolonsa.adaptation.pseudo_labels import MIN_THRESHOLD, DetectionLimits, count_detected_objects
from yolonsa.adaptation.teacher import EmaTeacher
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.schemes import Stage

PROBE_IMAGE_COUNT = 16


def create_criterion(
    inputs: RunInputs,
    loader: BatchLoader,
    student: Detector,
    teacher: EmaTeacher,
    stage: Stage,
    stream_counts: dict[str, int],
    autocast: Callable[[], AbstractContextManager[object]],
) -> TrainingCriterion:
    """Build the `TrainingCriterion` of the last five arguments, for the records of `loader` in the run of `inputs`."""
    criterion = TrainingCriterion(student, teacher, stage, stream_counts, autocast)
    known_classes = _find_known_classes(inputs, stage)
    incomplete_streams = [name for name, records in loader.streams.items() if _lacks_classes(records, known_classes)]
    predicted_streams = {*incomplete_streams, *(["unlabelled"] if stage.uses_teacher_labels else [])}
    if not predicted_streams:
        return criterion

    device, model = next(student.parameters()).device, teacher.model
    object_counts = [model.object_count]
    for name in predicted_streams:
        for records in batched(sample_evenly(loader.streams[name], PROBE_IMAGE_COUNT), stage.batch, strict=False):
            images = loader.load_records(records).images.to(device).permute(0, 3, 1, 2) / 255
            with torch.no_grad(), autocast():
                object_counts.append(count_detected_objects(model.candidates(model(images)), model.least_pseudo_conf))
    criterion.limits = DetectionLimits.from_object_count(max(object_counts), stage.max_det)
    if incomplete_streams:
        is_incomplete = np.repeat([name in incomplete_streams for name in stream_counts], list(stream_counts.values()))
        criterion.completer = LabelCompleter(
            # A teacher's errors are corrected only by the background loss of the unlabelled images that it labels.
            model if stage.uses_teacher_labels else deepcopy(model),
            torch.from_numpy(known_classes).to(device),
            torch.from_numpy(np.flatnonzero(is_incomplete)).to(device),
            max(_get_completion_conf(stage), model.least_pseudo_conf),
            criterion.limits,
        )
    return criterion


def apply_labeller_labels(inputs: RunInputs, stage: Stage, loader: BatchLoader) -> BatchLoader:
    """Distribute a labeller's labels, which `loader` holds as its unlabelled stream, by what is annotated.

    Returns:
        The loader. Its partly annotated target images have the labeller's boxes of their other classes. Its unlabelled
        images are not background for a class that no dataset annotates and that the labeller does not detect.
    """
    if not stage.uses_labeller_labels:
        return loader
    streams, labelled_images = dict(loader.streams), {record.image for record in inputs.partly_annotated_records}
    labels = {record.image: record for record in streams["unlabelled"] if record.image in labelled_images}
    if labels:
        unlabelled = [record for record in streams["unlabelled"] if record.image not in labels]
        streams["unlabelled"] = unlabelled or streams["unlabelled"]
    if labels and "labelled" in streams:
        conf = _get_completion_conf(stage)
        streams["labelled"] = [_merge_labels(record, labels.get(record.image), conf) for record in streams["labelled"]]
    annotated = _find_annotated_classes(inputs, [*_list_earlier_stages(inputs, stage), stage])
    if not annotated.all() and any(set(earlier.streams) != {"unlabelled"} for earlier in inputs.stages):
        for record in streams["unlabelled"]:
            annotated[record.classes[(record.classes >= 0) & (_get_scores(record) >= MIN_THRESHOLD)]] = True
        if not annotated.all():
            streams["unlabelled"] = [replace(record, annotated=annotated) for record in streams["unlabelled"]]
    return replace(loader, streams=streams)


def _merge_labels(record: Record, labels: Record | None, conf: float) -> Record:
    if labels is None or record.annotated is None:
        return record
    mask = ~record.annotated[labels.classes] & (_get_scores(labels) >= conf)
    boxes, classes = np.vstack([record.boxes, labels.boxes[mask]]), np.append(record.classes, labels.classes[mask])
    return replace(record, boxes=boxes, classes=classes, scores=None, region_classes=None)


def _get_scores(record: Record) -> NDArray[np.float32]:
    return np.ones(len(record.classes), np.float32) if record.scores is None else record.scores


def _get_completion_conf(stage: Stage) -> float:
    return stage.pseudo_conf if stage.uses_pseudo_labels and stage.pseudo_conf else COMPLETION_CONF


def _list_earlier_stages(inputs: RunInputs, stage: Stage) -> list[Stage]:
    return inputs.stages[: [other.name for other in inputs.stages].index(stage.name)]


def _find_annotated_classes(inputs: RunInputs, stages: Iterable[Stage]) -> NDArray[np.bool_]:
    """Return the (classes,) mask of the classes that a labelled image of one of `stages` is annotated for."""
    annotated = np.zeros(len(inputs.initial_model.names), bool)
    for name in {name for stage in stages for name in stage.streams} - {"unlabelled"}:
        for record in inputs.splits.streams[name]:
            if record.annotated is None:
                return np.ones_like(annotated)
            annotated |= record.annotated
    return annotated


def _find_known_classes(inputs: RunInputs, stage: Stage) -> NDArray[np.bool_]:
    """Return the (classes,) mask of the classes that the model which completes the labels of `stage` is trained on."""
    stages: list[Stage] = []
    for other in [*_list_earlier_stages(inputs, stage), stage]:
        stages = [*stages, other] if other.produces_labels or "head" in other.carry else [other]
    known_classes = _find_annotated_classes(inputs, stages if stage.uses_teacher_labels else stages[:-1])
    known_classes[list(inputs.baseline.class_indices) if inputs.baseline else []] = True
    return known_classes


def _lacks_classes(records: list[Record], classes: NDArray[np.bool_]) -> bool:
    return any(record.annotated is not None and (classes & ~record.annotated).any() for record in records)
