"""The inputs and resources that all stages of a run share."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from yolonsa.class_names import MERGED_CLASS_NAME, normalise_name
from yolonsa.config import TrainConfig, parse_train_config
from yolonsa.datasets.data_file import DomainPair, load_data
from yolonsa.datasets.fingerprints import compute_fingerprint, compute_legacy_fingerprint
from yolonsa.datasets.loading.batches import BatchLoader, compute_batch_shape
from yolonsa.datasets.loading.colour_limits import ColourLimits
from yolonsa.datasets.loading.compositing import MAX_PHOTO_COUNT, Compositor
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.lighting import LightingTransfer
from yolonsa.datasets.loading.pasting import Cutout, PastingLoader, extract_cutouts
from yolonsa.datasets.loading.tiling import Tiling
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.datasets.splits.selection import DatasetSplits, load_image_lists, select_splits
from yolonsa.detectors.loading import build_detector, is_randomly_initialised, load_initial_detector, read_class_names
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.inference.class_filter import find_class_index
from yolonsa.engine.inference.predictor import InferenceBackend, create_torch_backend
from yolonsa.engine.inference.tile_selection import select_tiling
from yolonsa.engine.labellers.protocol import LabellerContext
from yolonsa.engine.pipeline.baseline import InitialModel
from yolonsa.engine.pipeline.fine_tuning import apply_fine_tuning_defaults
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.freezing import find_frozen_modules
from yolonsa.engine.training.trainer import TrainerOptions
from yolonsa.engine.training.unused_keys import find_unused_keys
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Scheme, Stage

MAX_SOURCE_VAL_IMAGES = 1000  # the source score is only a sanity check, and is computed after every stage
OBJECT_COUNT_QUANTILE = 0.99  # one crowded image must not enlarge the static shapes of every step
TILING_FINGERPRINT = "tiled"  # the name of a fingerprint that only a tiled run has


def _count_objects(records: list[Record]) -> int:
    """Return the number of boxes in a crowded image of `records`."""
    return int(np.quantile([len(record.classes) for record in records] or [0], OBJECT_COUNT_QUANTILE, method="lower"))


@dataclass(frozen=True)
class RunInputs:
    """The validated inputs of a run.

    Attributes:
        config: The run's keys, with `imgsz` taken from the initial model where that applies.
        scheme: The whole scheme.
        stages: The stages of `scheme` that run on this data.
        splits: The records of each training stream and val split. In the streams, tiles replace the large images.
        drawn: Whether the images are the demo's drawn scenes.
        initial_model: The detector that the first stage trains, built for the data's classes.
        trained_model: The unmodified weights of `model=`, or None if they are not a trained detector.
        tiling: The resolved value of `tile=`.
        untiled_splits: `splits` with one record for each image file.
    """

    config: TrainConfig
    scheme: Scheme
    stages: list[Stage]
    splits: DatasetSplits
    drawn: bool
    initial_model: Detector
    trained_model: InitialModel | None
    tiling: Tiling
    untiled_splits: DatasetSplits

    @classmethod
    def load(
        cls,
        config: TrainConfig,
        scheme: Scheme,
        working_directory: Path | None = None,
        legacy_directory: Path | None = None,
    ) -> Self:
        """Read the data and build the model.

        Args:
            config: The run's keys.
            scheme: The scheme to run.
            working_directory: Passed to `load_data`.
            legacy_directory: The directory of a stored run with legacy fingerprints, whose image lists are kept.
        """
        if not config.data and not config.target:
            raise YolonsaError("Give data=, such as data=demo.yaml, or a trained model= and a target= of photos.")
        model_names = read_class_names(config.model) if scheme.pretrained else None
        if not config.data and not model_names:
            raise YolonsaError("With no data=, model= must be your trained weights, such as model=best.pt.")
        is_source_free = all(set(stage.streams) == {"unlabelled"} for stage in scheme.stages)
        names = model_names if is_source_free or not config.data else None
        data = load_data(config.data, config.target, config.root, names, working_directory)
        if config.classes or config.single_cls:
            names = _select_class_names(config, data.names)
            data = load_data(config.data, config.target, config.root, names, working_directory)
        sampling_keys = config.model_dump(include={"seed", "samples", "sampling", "shots"})
        legacy_lists = load_image_lists(legacy_directory) if legacy_directory else None
        splits = select_splits(data, scheme.streams, **sampling_keys, legacy_lists=legacy_lists)
        splits.val["source"] = sample_evenly(splits.val["source"], MAX_SOURCE_VAL_IMAGES)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            initial_model = build_detector(config.model, data.names, scheme.pretrained)
            loaded = load_initial_detector(config.model, scheme.pretrained)
        initial_model.intensity_ranges = splits.intensity_ranges
        trained_model = InitialModel(*loaded, data.names) if loaded else None
        if trained_model and trained_model.knows_all_classes and "imgsz" not in config.model_fields_set:
            config = parse_train_config(config.dump_explicit_values() | {"imgsz": trained_model.trained_imgsz})
        stages = _select_stages(scheme, splits, trained_model)
        if trained_model:
            stages = [
                apply_fine_tuning_defaults(stage, initial_model.lr0, trained_model.is_general) for stage in stages
            ]
        for stage in stages:
            find_frozen_modules(initial_model, () if stage.produces_labels else stage.freeze)  # raises before training
        tiling = _select_tiling(config, data, splits, trained_model)
        initial_model.tile, initial_model.source_tile = tiling.tile, tiling.source_tile
        splits.notes += [tiling.description] if tiling.description else []
        tiled_splits = replace(splits, streams=tiling.split_streams(splits.streams))
        object_counts = [_count_objects(records) for records in tiled_splits.streams.values()]
        initial_model.object_count = max(initial_model.object_count, config.max_det or 0, *object_counts)
        return cls(config, scheme, stages, tiled_splits, data.drawn, initial_model, trained_model, tiling, splits)

    @property
    def baseline(self) -> InitialModel | None:
        """The unmodified weights of `model=`, or None if they know none of the data's classes."""
        return self.trained_model if self.trained_model and self.trained_model.class_indices else None

    @property
    def pretrained(self) -> bool:
        """Whether `initial_model` has pretrained weights."""
        return not is_randomly_initialised(self.config.model, self.scheme.pretrained)

    @property
    def target_records(self) -> list[Record]:
        """The target's training records, labelled and unlabelled."""
        return [record for name, records in self.splits.streams.items() if name != "source" for record in records]

    @property
    def partly_annotated_records(self) -> list[Record]:
        """The labelled target records whose dataset does not annotate every class."""
        return [record for record in self.splits.streams.get("labelled", []) if record.annotated is not None]

    @cached_property
    def lighting(self) -> LightingTransfer:
        """The lighting transfer from the source's training images to the target's."""
        source_images, target_images = (
            [record.image for record in records] for records in (self.splits.streams["source"], self.target_records)
        )
        return LightingTransfer.fit(source_images, target_images)

    @cached_property
    def cutouts(self) -> list[Cutout]:
        """The source objects that `paste` uses."""
        return extract_cutouts(self.splits.streams["source"], self.config.imgsz)

    def find_unused_keys(self) -> dict[str, str]:
        """Return a message for each of the user's keys that affects no stage."""
        return find_unused_keys(self.config, self.stages, self.initial_model, self.pretrained)

    def composites_renders(self, stage: Stage) -> bool:
        """Return whether `stage` trains on transparent renders, whose backgrounds depend on `target_records`."""
        return self.splits.has_transparent_renders and "source" in stage.streams

    def list_images(self) -> list[str]:
        """Return the path of every training and val image, and of the videos among them."""
        record_lists = (*self.untiled_splits.streams.values(), *self.splits.val.values())
        return [record.image for records in record_lists for record in records] + self.splits.videos

    def compute_fingerprints(self, legacy: bool = False) -> dict[str, str]:
        """Return a hash of each stream and val split, and under "model" one of the class names and the model file."""
        record_lists = self.splits.streams | {f"{domain} val": records for domain, records in self.splits.val.items()}
        model_path = Path(self.config.model).expanduser()
        model_bytes = model_path.read_bytes() if model_path.is_file() else b""
        hash_records = compute_legacy_fingerprint if legacy else compute_fingerprint
        fingerprints = {name: hash_records(records) for name, records in record_lists.items()}
        if self.tiling.tile:
            fingerprints[TILING_FINGERPRINT] = f"{self.tiling.tile} {self.tiling.source_zoom}"
        model_digest = sha256(json.dumps(self.initial_model.names).encode() + model_bytes)
        return fingerprints | {"model": model_digest.hexdigest()[:16]}


def _select_class_names(config: TrainConfig, names: list[str]) -> list[str]:
    """Return the model's classes under `classes` or `single_cls`, for data that has the classes `names`."""
    if not config.single_cls:
        return [names[index] for index in sorted({find_class_index(key, names) for key in config.classes or ()})]
    if config.classes or not config.data or (len(names) > 1 and MERGED_CLASS_NAME in map(normalise_name, names)):
        raise YolonsaError(
            f"single_cls=True needs data=, no classes=, and no class named '{MERGED_CLASS_NAME}'. "
            "Otherwise merge classes in the data file, as in classes: {car: vehicle, bus: vehicle}."
        )
    return [MERGED_CLASS_NAME]


def _select_tiling(
    config: TrainConfig, data: DomainPair, splits: DatasetSplits, trained_model: InitialModel | None
) -> Tiling:
    def load_probe() -> tuple[InferenceBackend, list[int]] | None:
        if not trained_model:
            return None
        indices = {model_index: index for index, model_index in trained_model.class_indices.items()}
        # On the CPU in 32 bits, so that every rank and every resumed run gets the same tiles.
        backend = create_torch_backend(trained_model.detector, config.imgsz, amp=False)
        return backend, [indices.get(index, -1) for index in range(len(backend.names))]

    target = splits.streams.get("labelled", []) + splits.streams.get("unlabelled", [])
    if not target and data.target:  # a scheme that trains on the source alone
        images = data.target.list_images("train") or data.target.list_images("val")
        target = [Record.create_unlabelled(image) for image in images]
    stored_tile = trained_model.detector.tile if trained_model else None
    return select_tiling(config.tile, config.imgsz, splits.streams.get("source", []), target, load_probe, stored_tile)


def _select_stages(scheme: Scheme, splits: DatasetSplits, trained_model: InitialModel | None) -> list[Stage]:
    has_same_classes = bool(trained_model and trained_model.has_same_classes)
    facts = {
        "trained": trained_model,
        "known": trained_model and trained_model.is_general,
        "labeller": any(stage.labeller for stage in scheme.stages),
    }
    available_streams = {stream for stream, records in splits.streams.items() if records}
    stages = scheme.select_stages(available_streams, {fact for fact, value in facts.items() if value})
    if set(stages[0].streams) == {"unlabelled"} and stages[0].uses_teacher_labels and not has_same_classes:
        raise YolonsaError(f"Stage '{stages[0].name}' has no labels, so model= must be weights trained on the classes.")
    if facts["labeller"] and not any(stage.produces_labels for stage in stages):
        raise YolonsaError("labeller= needs unlabelled target images, and a scheme with a labeller stage such as auto.")
    return stages


@dataclass(frozen=True)
class RunContext:
    """A run's inputs, with the device, process group and caches of this process."""

    inputs: RunInputs
    device: torch.device
    distributed: DistributedContext
    image_cache: ImageCache
    model_cache: dict[str, nn.Module] = field(default_factory=dict)
    batch_sizes: dict[str, int] = field(default_factory=dict)  # selected by `batch_memory`, by stage name

    @property
    def config(self) -> TrainConfig:
        """The run's keys."""
        return self.inputs.config

    @property
    def trainer_options(self) -> TrainerOptions:
        """The settings of this run that a training step depends on."""
        config = self.config
        return TrainerOptions(
            self.device,
            self.distributed,
            config.seed,
            config.amp,
            config.compile,
            self.inputs.pretrained,
            config.step_graph,
        )

    @property
    def labeller_context(self) -> LabellerContext:
        """The part of this run that a labeller may read."""
        trained = self.inputs.trained_model
        streams = self.inputs.splits.streams
        if records := self.inputs.partly_annotated_records:  # the labeller supplies their other classes
            unlabelled = [Record.create_unlabelled(record.image) for record in records]
            streams = streams | {"unlabelled": streams.get("unlabelled", []) + unlabelled}
        return LabellerContext(
            names=self.inputs.initial_model.names,
            streams=streams,
            imgsz=self.config.imgsz,
            trainer_options=replace(self.trainer_options, distributed=DistributedContext()),
            save_seconds=self.config.save_seconds,
            add_relighting=self.add_relighting,
            model_cache=self.model_cache,
            trained_detector=(trained.detector, trained.trained_imgsz) if trained else None,
            tile_cache=self.image_cache if self.inputs.tiling.tile else None,
            distributed=self.distributed,
        )

    def build_loader(self, stage: Stage, seed: int, pseudo_labelled: list[Record] | None = None) -> BatchLoader:
        """Return this rank's loader for `stage`. If it uses a labeller's labels, `pseudo_labelled` holds them."""
        streams: dict[str, list[Record]] = {name: self.inputs.splits.streams[name] for name in stage.streams}
        imgsz, rank, world_size = self.config.imgsz, self.distributed.rank, self.distributed.world_size
        batch_shape = compute_batch_shape(list(streams.values()), imgsz, self.inputs.initial_model.stride)
        if pseudo_labelled and stage.uses_labeller_labels:
            streams["unlabelled"] = pseudo_labelled
        batch_sizes = stage.compute_stream_batch_sizes(stage.batch // world_size)
        pin_memory = self.device.type == "cuda"
        loader = BatchLoader(
            streams,
            batch_sizes,
            imgsz,
            batch_shape,
            self.image_cache,
            seed,
            rank,
            world_size,
            pin_memory,
            worker_count=self.config.workers,
        )
        if stage.uses_pasting and self.inputs.cutouts:
            # Objects in an unlabelled image would train as background, so such images are the last choice.
            backgrounds = pseudo_labelled or self.inputs.splits.streams.get("labelled") or self.inputs.target_records
            loader = PastingLoader(
                **vars(loader),
                cutouts=self.inputs.cutouts,
                backgrounds=backgrounds,
                paste_probability=stage.paste,
                colour_limits=ColourLimits(*stage.colour_limits),
                max_scale_change=stage.get_bound_value("scale"),
            )
        return self.add_relighting(loader, stage, pseudo_labelled)

    def add_relighting(
        self, loader: BatchLoader, stage: Stage, pseudo_labelled: list[Record] | None = None
    ) -> BatchLoader:
        """Return `loader` with `stage.relight` applied to its source images, and photos behind transparent ones."""
        if self.inputs.composites_renders(stage):
            labelled = self.inputs.splits.streams.get("labelled", [])
            photos = sample_evenly(
                pseudo_labelled + labelled if pseudo_labelled else self.inputs.target_records, MAX_PHOTO_COUNT
            )
            loader = replace(loader, compositor=Compositor(photos, ColourLimits(*stage.colour_limits)))
        if not stage.uses_relighting:
            return loader
        lighting = replace(self.inputs.lighting, limits=ColourLimits(*stage.colour_limits))
        return replace(loader, lighting=lighting, relight_probability=stage.relight)
