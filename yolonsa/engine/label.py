"""`yolonsa label`: create a dataset of model-labelled images, for correction in a labelling tool."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from torch import Tensor

from yolonsa.adaptation.pseudo_labels import MIN_SCORE, compute_class_thresholds
from yolonsa.class_names import normalise_name
from yolonsa.config import LabelConfig
from yolonsa.datasets.domain import Domain
from yolonsa.datasets.io.images import IMAGE_SUFFIXES
from yolonsa.datasets.labels.corrections import write_originals
from yolonsa.datasets.splits.selection import list_unpickable_images
from yolonsa.datasets.video.decoding import VIDEO_SUFFIXES, is_video
from yolonsa.datasets.video.frame_cache import describe_clips, list_new_frames, load_clip
from yolonsa.detectors.loading import load_detector
from yolonsa.detectors.protocol import Maps
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.inference.active_learning import compute_informativeness, select_informative_images
from yolonsa.engine.inference.backends import is_export, load_backend, resolve_model_path
from yolonsa.engine.inference.label_files import DATASET_DESCRIPTION, write_coco_dataset, write_yolo_dataset
from yolonsa.engine.inference.media_sources import MediaSource, open_media_source
from yolonsa.engine.inference.predictor import InferenceBackend, create_torch_backend, detect_objects
from yolonsa.engine.pipeline.next_run import NextRun, plan_next_run
from yolonsa.engine.pipeline.stages.standalone_labelling import label_with_ensemble
from yolonsa.errors import YolonsaError
from yolonsa.escaping import format_command
from yolonsa.evaluation.matching import Detections
from yolonsa.files import write_atomically, write_text
from yolonsa.reporting.progress import track_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelResult:
    """The result of `label`.

    Attributes:
        folder: The output directory.
        data: The data file that lists all its images.
        images: The number of images.
        counts: The number of boxes by class name.
        thresholds: The confidence threshold by class name.
        picked: The copies of the images that `pick=` selected, by descending priority.
        skipped: An error message for each file that could not be read.
    """

    folder: Path
    data: Path
    images: int
    counts: dict[str, int]
    thresholds: dict[str, float]
    picked: list[Path]
    skipped: list[str]


def label(config: LabelConfig) -> LabelResult:
    """Copy the images of `config.source` to a new output directory, with the detections of `config.model` as labels.

    With `pick`, only the unlabelled training images are copied, and pick.yaml adds their corrections to their dataset.
    """
    source = open_media_source(config.source, IMAGE_SUFFIXES + VIDEO_SUFFIXES, for_dataset=True)
    features: list[Tensor] = []
    backend = _load_backend_with_features(config, features) if config.pick else load_backend(config)
    _replace_videos_by_frames(source)
    names, files = backend.names, list(source.stems)
    next_run = plan_next_run(resolve_model_path(config.model), names, source.path, files) if config.pick else None
    originals = _select_pickable_images(source, next_run.target) if next_run else dict(zip(files, files, strict=True))
    output_directory, files = source.create_output_directory(config, "label"), list(originals)
    frames = source.iterate_frames(files, backend, keep_originals=False)
    uses_ensemble, pass_counts = bool(config.labeller or config.data), []
    detections: dict[str, Any] = {}
    if uses_ensemble and not config.pick:  # only the list of readable files is needed
        detections = dict.fromkeys(files[frame.index] for frame in frames)
    else:
        min_score = MIN_SCORE if config.conf is None else min(MIN_SCORE, config.conf)
        results = detect_objects(backend, frames, config.batch, min_score, config.iou, config.max_det)
        for frame, frame_detections in track_progress(results, "Labelling", len(files)):
            detections[files[frame.index]] = frame_detections
            pass_counts.append(frame.pass_count)
    if not detections:
        output_directory.rmdir()
        raise YolonsaError(min(source.skipped))

    if uses_ensemble:
        ensemble_detections, notes = label_with_ensemble(config, resolve_model_path(config.model), list(detections))
        detections = dict(zip(detections, ensemble_detections, strict=True))
        source.notes += notes
    thresholds = _compute_thresholds(list(detections.values()), len(names), config.conf)
    copies = {file: f"images/{source.stems[file]}{Path(file).suffix}" for file in sorted(detections)}
    labels = {
        copy: detections[file].filter_by_mask(detections[file].scores >= thresholds[detections[file].classes])
        for file, copy in copies.items()
    }
    for file, copy in copies.items():
        (output_directory / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, output_directory / copy)  # a link would let a labelling tool modify the original
    label_names = _convert_to_dataset_names(names, next_run.target) if next_run else names
    picked = []
    if config.pick and next_run:
        processed_files = list(detections)  # in the order of `features`
        informativeness = compute_informativeness(list(detections.values()), thresholds)
        embeddings = torch.stack([passes.mean(0) for passes in torch.cat(features).split(pass_counts)])
        indices = select_informative_images(processed_files, informativeness, embeddings, config.pick)
        picked = [copies[processed_files[index]] for index in indices]
        if config.format == "coco":
            write_coco_dataset(output_directory / "pick.json", label_names, {copy: labels[copy] for copy in picked})
        _write_pick_files(output_directory, picked, {copy: originals[file] for file, copy in copies.items()}, next_run)
    data_file = _write_dataset(output_directory, config.format, label_names, labels)

    counts = np.bincount(np.concatenate([image.classes for image in labels.values()]), minlength=len(names))
    result = LabelResult(
        folder=output_directory,
        data=data_file,
        images=len(labels),
        counts=dict(zip(names, counts.tolist(), strict=True)),
        thresholds=dict(zip(names, thresholds.tolist(), strict=True)),
        picked=[output_directory / copy for copy in picked],
        skipped=source.skipped,
    )
    source.log_skipped_files()
    _log_summary(result, config, next_run)
    return result


def _replace_videos_by_frames(source: MediaSource) -> None:
    """Replace each video of `source.stems` by its sampled frames, in the video's output directory."""
    if not (clips := [load_clip(file) for file in source.stems if is_video(file)]):
        return
    new_frames = set(list_new_frames(clips, source.stems))
    for clip in clips:
        directory = PurePosixPath(source.stems.pop(clip.video)).parent
        source.stems |= {frame: str(directory / Path(frame).stem) for frame in clip.frames if frame in new_frames}
        source.skipped += filter(None, [clip.problem])
    if not source.stems:
        raise YolonsaError(min(source.skipped))
    source.notes.append(f"{describe_clips(clips)}.")


def _select_pickable_images(source: MediaSource, domain: Domain) -> dict[str, str]:
    """Return the path in `domain` of each file of `source` that is an unlabelled training image. Count the others."""
    unpickable = list_unpickable_images(domain)
    images = {os.path.realpath(image): image for image in domain.list_images("train") if image not in unpickable}
    originals = {file: image for file in source.stems if (image := images.get(os.path.realpath(file)))}
    if skipped_count := len(source.stems) - len(originals):
        reason = f"labelled, reserved for val or test, or in no split of {domain.reader.root}"
        if not originals:
            raise YolonsaError(f"pick= has no candidate: all {skipped_count:,} images in {source.path} are {reason}.")
        source.notes.append(f"Not picked from: {skipped_count:,} images that are {reason}.")
    return originals


def _convert_to_dataset_names(names: list[str], domain: Domain) -> list[str]:
    """Invert the `classes` mapping of `domain`, which also applies to its corrections."""
    inverse = {normalise_name(name): key for key, name in reversed((domain.config.classes or {}).items())}
    return [inverse.get(normalise_name(name), name) for name in names]


def _load_backend_with_features(config: LabelConfig, features: list[Tensor]) -> InferenceBackend:
    """Return a backend that appends the (B, C) average-pooled features of each batch to `features`."""
    path = resolve_model_path(config.model)
    if is_export(path):
        raise YolonsaError(f"pick= requires feature maps, which the export {path} does not output. Pass the .pt file.")
    detector, trained_imgsz = load_detector(path)

    def collect_features(maps: Maps) -> None:
        features.append(torch.cat([level.float().mean((2, 3)) for level in maps.features], 1).cpu())

    detector = detector.to(select_device(config.device))
    return create_torch_backend(detector, config.imgsz or trained_imgsz, on_maps=collect_features).override_tile(
        config.tile
    )


def _compute_thresholds(detections: list[Detections], class_count: int, conf: float | None) -> NDArray[np.float32]:
    if conf is not None:
        return np.full(class_count, conf, np.float32)
    scores = torch.from_numpy(np.concatenate([image.scores for image in detections]))
    classes = torch.from_numpy(np.concatenate([image.classes for image in detections]))
    # The margin keeps rounding from dropping a class's only detection, whose score equals the threshold.
    return compute_class_thresholds(scores, classes, class_count).numpy() - np.float32(1e-5)


def _write_dataset(directory: Path, label_format: str, names: list[str], labels: dict[str, Detections]) -> Path:
    """Write the labels and then data.yaml, which therefore implies a complete dataset. Return its path."""
    content: dict[str, Any] = {"names": names}
    if label_format == "coco":
        write_coco_dataset(directory / "annotations.json", names, labels)
        content["source"] = {"format": "coco", "train": "annotations.json", "images": "images", "val": []}
    else:
        write_yolo_dataset(directory, names, labels)
        content |= {"train": "images", "val": "images"}  # the Ultralytics layout, which other tools read
    _write_data_file(directory / "data.yaml", content)
    return directory / "data.yaml"


def _write_pick_files(directory: Path, picked: list[str], originals: dict[str, str], next_run: NextRun) -> None:
    with write_atomically(directory / "pick.txt") as temporary_path:
        temporary_path.write_bytes(os.fsencode("".join(f"./{copy}\n" for copy in picked)))
    write_originals(directory, originals, next_run.target.reader.root)
    _write_data_file(directory / "pick.yaml", next_run.build_data_file(directory))


def _write_data_file(path: Path, content: dict[str, Any]) -> None:
    text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False, default_flow_style=None)
    write_text(path, f"# {DATASET_DESCRIPTION}\n{text}")


def _log_summary(result: LabelResult, config: LabelConfig, next_run: NextRun | None) -> None:
    logger.info(f"Model-labelled {result.images:,} images, with {sum(result.counts.values()):,} boxes.")
    for name, box_count in result.counts.items():
        if box_count:
            logger.info(f"  {name}: {box_count:,} with conf >= {result.thresholds[name]:.2f}")
    keys: dict[str, object] = {"target": result.data}
    if config.pick and next_run:
        keys = {**next_run.keys, "target": result.folder / "pick.yaml"}
        logger.info(f"Label the {len(result.picked):,} images in {result.folder / 'pick.txt'} first.")
        if len(result.picked) < config.pick:
            logger.info(f"pick={config.pick} exceeds the number of candidates that are not near-duplicates.")
    model = "WEIGHTS.pt" if is_export(resolve_model_path(config.model)) else config.model
    logger.info("Correct the labels in %s. Unchanged labels are not used as ground truth. Then run:", result.folder)
    logger.info("  %s", format_command("train", model=model, **keys))
