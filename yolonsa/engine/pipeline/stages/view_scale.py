"""The values of `source_zoom=auto` and `crop=auto`, from the sizes of the labelled and pseudo-labelled objects."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from yolonsa.adaptation.pseudo_labels import compute_class_thresholds
from yolonsa.datasets.loading.batches import compute_batch_shape
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.schemes import Stage

MAX_SAMPLED_IMAGES = 500
MIN_OBJECT_COUNT = 5  # of a class in each domain
MIN_ZOOM_FACTOR, MAX_ZOOM_FACTOR = 1.5, 3.0  # the views' random zoom covers a smaller difference
OBJECT_SIZE_QUANTILE = 0.9
VIEW_TO_OBJECT_RATIO = 3.5
MIN_VIEW_SIDE = 160  # pixels


@dataclass(frozen=True)
class StreamObjects:
    """The (N,) classes and sizes of a stream's objects, and the size of its images. A size is sqrt(area) in pixels."""

    classes: NDArray[np.int16]
    sizes: NDArray[np.float32]
    image_size: float


def _measure_objects(records: list[Record], context: RunContext) -> StreamObjects:
    records, model = sample_evenly(records, MAX_SAMPLED_IMAGES), context.inputs.initial_model
    image_size = math.sqrt(math.prod(compute_batch_shape([records], context.config.imgsz, model.stride)))
    boxes, classes = (np.concatenate([getattr(record, name) for record in records]) for name in ("boxes", "classes"))
    mask = classes >= 0
    if scored := [record.scores for record in records if record.scores is not None]:
        scores = np.concatenate(scored)
        thresholds = compute_class_thresholds(torch.from_numpy(scores), torch.from_numpy(classes), len(model.names))
        mask &= scores >= thresholds.numpy()[classes.clip(0)]
    return StreamObjects(classes[mask], image_size * np.sqrt((boxes[mask, 2:] - boxes[mask, :2]).prod(1)), image_size)


def _select_source_zoom(objects: dict[str, StreamObjects]) -> float:
    """Return the median over classes of the target's object size relative to the source's, or 1 if that is near 1."""
    if not (source := objects.get("source")):
        return 1.0
    ratios = []
    for target in (stream for name, stream in objects.items() if name != "source"):
        for index in np.unique(target.classes):
            target_sizes, source_sizes = (stream.sizes[stream.classes == index] for stream in (target, source))
            if min(len(target_sizes), len(source_sizes)) >= MIN_OBJECT_COUNT:
                ratios.append(np.median(target_sizes) / np.median(source_sizes))
    zoom = float(np.clip(np.median(ratios or [1]), 1 / MAX_ZOOM_FACTOR, MAX_ZOOM_FACTOR))
    return round(zoom, 1) if max(zoom, 1 / zoom) >= MIN_ZOOM_FACTOR else 1.0


def _select_crop(objects: dict[str, StreamObjects], source_zoom: float) -> float:
    """Return the fraction of the image's side that holds the large objects of each stream with their context."""
    large_sizes = [
        np.quantile(stream.sizes, OBJECT_SIZE_QUANTILE) * (source_zoom if name == "source" else 1)
        for name, stream in objects.items()
        if len(stream.sizes)
    ]
    view_size = max(MIN_VIEW_SIDE, VIEW_TO_OBJECT_RATIO * float(max(large_sizes, default=math.inf)))
    return round(min(1.0, view_size / max(stream.image_size for stream in objects.values())), 2)


def select_view_scale(stage: Stage, context: RunContext, pseudo_labelled: list[Record] | None = None) -> Stage:
    """Return `stage` with numbers for `source_zoom` and `crop`.

    `source_zoom=auto` is 1 if `scale` is bound, since size may then distinguish the classes. `crop=auto` is 1 where a
    smaller view does not add steps: without `time=`, and on a GPU, whose step is bound by kernel launches.

    Args:
        stage: A detector stage.
        context: The run.
        pseudo_labelled: The unlabelled stream with a labeller's scored boxes, if there are any yet.
    """
    if "auto" not in (stage.crop, stage.source_zoom):
        return stage
    streams: dict[str, list[Record]] = {name: context.inputs.splits.streams[name] for name in stage.streams}
    if pseudo_labelled and "unlabelled" in streams:
        streams["unlabelled"] = pseudo_labelled
    objects = {name: _measure_objects(records, context) for name, records in streams.items()}
    zoom, crop = stage.source_zoom, stage.crop
    if zoom == "auto":
        zoom = 1.0 if "scale" in stage.bound_keys else _select_source_zoom(objects)
    if crop == "auto":
        adds_steps = context.config.time and context.device.type == "cpu" and not stage.has_full_views
        crop = _select_crop(objects, zoom) if adds_steps else 1.0
    return stage.model_copy(update={"source_zoom": zoom, "crop": crop})
