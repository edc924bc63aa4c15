"""`auto`'s labeller stage outside a run, for the verb `label`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from yolonsa.config import LabelConfig, parse_train_config
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.selection import select_splits
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.inference.predictor import create_torch_backend
from yolonsa.engine.inference.tile_selection import select_tiling
from yolonsa.engine.inference.tiling import merge_tile_records
from yolonsa.engine.labellers.ensemble import EnsembleLabeller
from yolonsa.engine.labellers.protocol import LabellerContext
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.events import ignore_event
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.engine.training.trainer import TrainerOptions
from yolonsa.evaluation.matching import Detections
from yolonsa.schemes import load_scheme


def label_with_ensemble(
    config: LabelConfig, weights_path: Path, images: list[str]
) -> tuple[list[Detections], list[str]]:
    """Label `images` with `config.labeller`, the model, and a foundation head trained on the source of `config.data`.

    Args:
        config: The keys of `label`.
        weights_path: The `.pt` file of `config.model`, which defines the classes.
        images: The paths to label.

    Returns:
        The unthresholded detections of each image, and lines that name each class's labellers.
    """
    detector, trained_imgsz = load_detector(weights_path)
    streams = {"unlabelled": [Record.create_unlabelled(image) for image in images]}
    if config.data:
        data = replace(load_data(config.data, None, None, detector.names), target=None)
        streams |= select_splits(data, {"source"}).streams
    device, imgsz = select_device(config.device), config.imgsz or trained_imgsz
    tiling = select_tiling(
        detector.tile or False if config.tile == "auto" else config.tile,
        imgsz,
        streams.get("source", []),
        streams["unlabelled"],
        lambda: (create_torch_backend(detector, imgsz), list(range(len(detector.names)))) if config.data else None,
    )
    streams = tiling.split_streams(streams)
    keys = config.model_dump(include={"labeller", "foundation", "foundation_views"}, exclude_none=True)
    train_config = parse_train_config(keys | {"foundation_photos": len(streams["unlabelled"]), "relight": 0})
    scheme = load_scheme(train_config)
    stage = next(stage for stage in scheme.stages if stage.produces_labels)
    stage = stage.model_copy(
        update={"streams": {name: stage.streams[name] for name in stage.streams if streams.get(name)}}
    )
    options = TrainerOptions(device, DistributedContext(), seed=0, amp=True, compile=False, pretrained=True)
    context = LabellerContext(
        detector.names, streams, imgsz, options, float("inf"), lambda loader, _: loader, {}, (detector, imgsz)
    )
    with (
        TemporaryDirectory() as directory,
        closing(ImageCache(train_config.cache_gb)) as image_cache,
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        context = replace(context, tile_cache=image_cache if tiling.tile else None)
        stage, _ = EnsembleLabeller(stage, context).plan_stage(None, 0.0)
        result = EnsembleLabeller(stage, context).label_images(StageDirectory(Path(directory)), ignore_event)
    return merge_tile_records(result.labels.to_records()), result.notes
