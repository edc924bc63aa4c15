"""The evidence of a run whose target has no val labels: detections on its photos, and agreement between models."""

from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np

from yolonsa.adaptation.pseudo_labels import compute_class_thresholds
from yolonsa.boxes import MIN_SCORE
from yolonsa.datasets.io.tiles import TILE_OVERLAP, get_file_path
from yolonsa.datasets.loading.tiling import sample_tile_paths
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.inference.predictor import InferenceBackend, create_torch_backend, detect_objects, read_frames
from yolonsa.engine.labellers.protocol import PseudoLabels
from yolonsa.engine.pipeline.evidence.score_sample import write_score_sample
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages.protocol import PipelineState
from yolonsa.evaluation.label_free import LabelFreeEvidence, compute_agreement, count_detections, estimate_object_counts
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.detection_examples import DEFAULT_CONF
from yolonsa.reporting.headline import NO_LABELS_MESSAGE, START_STAGE_NAME
from yolonsa.reporting.label_free import PREDICTION_DIRECTORY_NAME, SAMPLE_DIRECTORY_NAME

PREVIEW_IMAGE_COUNT = 64
MAX_TILED_PHOTOS = 16
FINAL_MODEL_NAME = "best.pt"


def add_label_free_evidence(
    result: TrainResult, context: RunContext, state: PipelineState, writes_sample: bool
) -> TrainResult:
    """Run the final model and an earlier one on random target photos, and store their detections in the run directory.

    Args:
        result: The finished stages, without a target score.
        context: The run.
        state: The final detector, and the labeller with its labels.
        writes_sample: Whether to copy photos for the user to label.

    Returns:
        `result` with its evidence, which is None if the target has no readable photo.
    """
    photos, config, names = context.inputs.splits.unscored_images, context.config, result.names
    if not photos:
        return result
    result = replace(result, notes=[*result.notes, NO_LABELS_MESSAGE])
    images = _select_preview_images(context, state)
    frames = list(read_frames(images, config.imgsz))
    if not frames:
        return result
    backends, classes = _select_earlier_model(result, context)
    final_name = result.stages[-1].name
    backends[final_name] = create_torch_backend(deepcopy(state.detector).to(context.device), config.imgsz, config.amp)
    classes[final_name] = set(range(len(names)))
    detections = {
        name: {
            images[frame.index]: boxes
            for frame, boxes in detect_objects(backend, frames, conf=MIN_SCORE, max_det=config.max_det)
        }
        for name, backend in backends.items()
    }
    images = [images[frame.index] for frame in frames]

    def build_predictions(by_image: dict[str, Detections]) -> Evaluation:
        return Evaluation(names, list(map(Record.create_unlabelled, images)), [by_image[image] for image in images])

    counts, models = {}, {}
    for name, by_image in detections.items():
        kept = {image: boxes.filter_by_mask(boxes.scores > DEFAULT_CONF) for image, boxes in by_image.items()}
        predictions = build_predictions(kept)
        predictions.save(result.folder / PREDICTION_DIRECTORY_NAME / f"{name}.npz")
        totals = count_detections(predictions).sum(0).tolist()
        counts[name] = {names[index]: totals[index] for index in sorted(classes[name])}
        models[FINAL_MODEL_NAME if name == final_name else name] = predictions, classes[name]
    members = state.labelling[0].split_labels(state.labelling[1]) if state.labelling else {}
    for key, (labels, class_indices) in members.items():
        models[f"{key} labeller"] = build_predictions(_threshold_labels(labels, len(names))), class_indices
    final = models[FINAL_MODEL_NAME] = models.pop(FINAL_MODEL_NAME)  # last in each pair
    agreement = {
        f"{first_name} and {second_name}": values
        for (first_name, first), (second_name, second) in combinations(models.items(), 2)
        if first_name not in backends or second is final
        if (values := compute_agreement(first[0], second[0], first[1] & second[1]))
    }
    sample, tiling = None, context.inputs.tiling
    if writes_sample:
        pass_count = tiling.count_passes(list(map(Record.create_unlabelled, photos)), "target") / len(photos)
        object_counts = estimate_object_counts(list(detections[final_name].values()), len(names))
        photo_counts = object_counts * max(1, pass_count * (1 - TILE_OVERLAP) ** 2)
        sample = write_score_sample(result.folder / SAMPLE_DIRECTORY_NAME, photos, names, photo_counts)
    return replace(result, label_free=LabelFreeEvidence(len(images), bool(tiling.tile), counts, agreement, sample))


def _select_preview_images(context: RunContext, state: PipelineState) -> list[str]:
    """Return random photos, or in a tiled run random tiles of a few photos, in the order that decodes each once."""
    tile = context.inputs.tiling.tile
    if state.labelling:  # it may have labelled only a subset, and all models are compared on the same images
        images = shuffle_by_hash(state.labelling[1].images, 0)
    else:
        photos = shuffle_by_hash(context.inputs.splits.unscored_images, 0)
        images = shuffle_by_hash(sample_tile_paths(photos[:MAX_TILED_PHOTOS], tile), 0) if tile else photos
    if tile:
        files = list(dict.fromkeys(map(get_file_path, images)))[:MAX_TILED_PHOTOS]
        images = [image for image in images if get_file_path(image) in files]
    return sorted(images[:PREVIEW_IMAGE_COUNT])


def _select_earlier_model(
    result: TrainResult, context: RunContext
) -> tuple[dict[str, InferenceBackend], dict[str, set[int]]]:
    """Return the backend and the class indices, by stage name, of the model before adaptation, if there is one."""
    baseline, config = context.inputs.baseline, context.config
    name = next((stage.name for stage in context.inputs.stages[:-1] if not stage.produces_labels), None)
    if baseline and (baseline.knows_all_classes or not name):
        backend = baseline.create_backend(context.device, config.imgsz, config.amp)
        return {START_STAGE_NAME: backend}, {START_STAGE_NAME: set(baseline.class_indices)}
    if not name:
        return {}, {}
    detector = load_detector(result.weights.with_name(f"{name}.pt"))[0].to(context.device)
    return {name: create_torch_backend(detector, config.imgsz, config.amp)}, {name: set(range(len(result.names)))}


def _threshold_labels(labels: PseudoLabels, class_count: int) -> dict[str, Detections]:
    """Return each image's boxes that reach the adaptive thresholds, since labellers' scores have different scales."""
    # The margin keeps rounding from dropping a class's only box, whose score equals the threshold.
    thresholds = compute_class_thresholds(labels.scores, labels.classes, class_count).numpy() - 1e-5
    detections = (Detections(row.boxes, row.classes, np.asarray(row.scores)) for row in labels.to_records())
    kept = (boxes.filter_by_mask(boxes.scores >= thresholds[boxes.classes]) for boxes in detections)
    return dict(zip(labels.images, kept, strict=True))
