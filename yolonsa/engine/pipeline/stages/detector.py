"""Stages with `trains: detector`."""

import math
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, override

import torch

from yolonsa.adaptation.pseudo_labels import MIN_THRESHOLD
from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.io.tiles import get_file_path
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.detectors.loading import load_detector
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.inference.predictor import evaluate_detector
from yolonsa.engine.labellers.models import DetectorModel
from yolonsa.engine.labellers.protocol import DAMAGED_IMAGES_KEY, PseudoLabels
from yolonsa.engine.pipeline.results import StageResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages.partial_labels import apply_labeller_labels, create_criterion
from yolonsa.engine.pipeline.stages.protocol import (
    INFERENCE_TIME_FRACTION,
    PipelineState,
    StageCost,
    StageKind,
    StageOutput,
    StagePlan,
)
from yolonsa.engine.pipeline.stages.teacher_anchor import ANCHOR_IMAGE_COUNT, TeacherAnchor
from yolonsa.engine.pipeline.stages.view_scale import select_view_scale
from yolonsa.engine.pipeline.training_samples import save_training_samples
from yolonsa.engine.training.batch_size import measure_peak_bytes, select_batch_size
from yolonsa.engine.training.callbacks import train_with_callbacks
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.engine.training.trainer import StageTrainer, compute_stage_seed, measure_step_seconds
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.scorer import Score
from yolonsa.schemes import Stage

MAX_UNMEASURED_STEPS = 10  # timing a stage this short would take as long as training it
MAX_MEASUREMENT_SECONDS = 6.0
MEASUREMENT_BUDGET_FRACTION = 0.004
SAVE_SECONDS = 0.5


class DetectorStage(StageKind):
    """Trains the previous stage's detector, and scores the resulting teacher on the val images."""

    fills_budget = True

    def __init__(self, stage: Stage, context: RunContext) -> None:
        super().__init__(stage, context)
        if stage.batch_memory and context.device.type == "cuda":
            self.stage = stage.model_copy(update={"batch": self._select_batch_size(), "batch_memory": None})

    @staticmethod
    @override
    def select_used_keys(stage: Stage) -> set[str]:
        return stage.detector_keys

    @staticmethod
    @override
    def validate_device_count(stage: Stage, device_count: int) -> None:
        if stage.batch_memory and device_count > 1:
            return  # the selected size is a multiple
        if stage.batch % device_count:
            raise YolonsaError(f"batch={stage.batch} cannot be split over {device_count} devices. Use a multiple.")
        stage.compute_stream_batch_sizes(stage.batch // device_count)

    @override
    def measure_cost(self, measured_costs: dict[str, StageCost]) -> StageCost | None:
        stage = self.stage
        budget_hours = None if stage.steps else self.context.config.time
        if not budget_hours and self._count_steps() <= MAX_UNMEASURED_STEPS:
            return None
        duration_seconds = min(MAX_MEASUREMENT_SECONDS, MEASUREMENT_BUDGET_FRACTION * 3600 * (budget_hours or 0))
        settings = stage.dump_changed_values(self.select_used_keys(stage) - {"name", "labels"})
        key = repr((settings, stage.uses_teacher_labels, duration_seconds))
        if key not in measured_costs:
            measured_costs[key] = self._time_steps(duration_seconds)
        return measured_costs[key]

    @override
    def create_plan(
        self, budget_seconds: float | None, cost: StageCost | None, refinement_image_seconds: float
    ) -> StagePlan:
        steps = max(1, int(budget_seconds / cost.step_seconds)) if budget_seconds and cost else self._count_steps()
        seconds = cost.step_seconds * steps + cost.overhead_seconds if cost else None
        scalable_seconds = cost.step_seconds * steps + cost.decode_seconds if budget_seconds and cost else 0.0
        return StagePlan(self.stage.model_copy(update={"steps": steps}), seconds, scalable_seconds)

    @override
    def describe_plan(self) -> list[str]:
        stage = self.stage
        if stage.batch_memory:
            return [f"Stage '{stage.name}' keeps batch={stage.batch}: only a CUDA GPU's memory is measured."]
        is_selected = any(other.name == stage.name and other.batch_memory for other in self.context.inputs.stages)
        return [f"Stage '{stage.name}' uses batch={stage.batch}."] if is_selected else []

    @override
    def count_epochs(self) -> float:
        image_count, batch_size = self._get_first_stream_sizes()
        return (self.stage.steps or 1) * batch_size / image_count

    @override
    def train(self, state: PipelineState, directory: StageDirectory, emit_event: EventEmitter) -> StageOutput | None:
        stage, context = self.stage, self.context
        pseudo_labelled = self._load_pseudo_labelled_records(state, directory)
        notes = []
        if pseudo_labelled and not _has_pseudo_labels(pseudo_labelled, stage):
            # Training on these images would teach the detector that every object in them is background.
            streams = {name: weight for name, weight in stage.streams.items() if name != "unlabelled"}
            if not streams:
                return self._skip_training(state.detector, directory) if context.distributed.is_main_process else None
            stage = stage.model_copy(update={"streams": streams, "paste": 0.0})
            notes.append(f"Stage '{stage.name}' got no pseudo-labels, so it did not train on the unlabelled images.")
        stage = select_view_scale(stage, context, pseudo_labelled)
        if self.stage.source_zoom == "auto" and stage.source_zoom != 1:
            notes.append(f"Stage '{stage.name}' zoomed the source by {stage.source_zoom}, to the target's object size.")
        parts, initial_parts = state.detector.parts(), context.inputs.initial_model.parts()
        for part in parts.keys() - set(stage.carry):
            for module, initial_module in zip(parts[part], initial_parts[part], strict=True):
                module.load_state_dict(initial_module.state_dict())
        loader = context.build_loader(stage, compute_stage_seed(context.config.seed, stage), pseudo_labelled)
        loader = apply_labeller_labels(context.inputs, stage, loader)
        criterion_class = partial(create_criterion, context.inputs, loader)
        trainer = StageTrainer(
            state.detector,
            stage,
            stage.steps or 1,
            loader,
            context.trainer_options,
            criterion_class,
            self.count_epochs(),
        )
        if stage.uses_teacher_labels and stage.anchored:
            trainer.callbacks.append(self._create_anchor(trainer.ema.model))
        trainer.callbacks += state.callbacks
        train_with_callbacks(trainer, directory, context.config.save_seconds, emit_event)
        if not context.distributed.is_main_process:
            return None
        result = self._evaluate_stage(trainer, loader, directory)
        return StageOutput(trainer.ema.model.state_dict(), result, trainer.rows, notes + trainer.notes)

    @override
    def apply_output(self, state: PipelineState, stored_state: dict[str, Any]) -> None:
        state.detector.load_state_dict(stored_state)

    @override
    def save_weights(self, state: PipelineState, path: Path) -> None:
        state.detector.save(path, self.context.config.imgsz)

    @override
    def is_output_compatible(self, stored_state: dict[str, Any], weights_path: Path) -> bool:
        # A state dict omits attributes such as BatchNorm's eps. A weights file has them, and loading converts it to
        # the current form, so the two are equal only if that form has not changed.
        if not weights_path.is_file():
            return False
        rebuilt_state = self.context.inputs.initial_model.state_dict()
        loaded_state = load_detector(weights_path)[0].state_dict()
        return stored_state.keys() == rebuilt_state.keys() == loaded_state.keys() and all(
            tensor.shape == rebuilt_state[name].shape and torch.equal(tensor, loaded_state[name])
            for name, tensor in stored_state.items()
        )

    def _get_first_stream_sizes(self) -> tuple[int, int]:
        """Return the image count and the batch size of the stream that defines an epoch."""
        stream = next(iter(self.stage.streams))
        batch_size = self.stage.compute_stream_batch_sizes(self.stage.batch)[stream]
        return len(self.context.inputs.splits.streams[stream]), batch_size

    def _count_steps(self) -> int:
        image_count, batch_size = self._get_first_stream_sizes()
        return self.stage.steps or math.ceil((self.stage.epochs or 1) * image_count / batch_size)

    def _create_anchor(self, teacher: Detector) -> TeacherAnchor:
        context, splits, streams = self.context, self.context.inputs.splits, self.stage.streams
        renders = (splits.val["source"] or splits.streams["source"]) if "source" in streams else []
        photos = [] if "labelled" in streams else splits.streams["unlabelled"]  # target labels may change the box size

        def predict_records(detector: Detector, records: list[Record]) -> list[Record]:
            return DetectorModel(detector, context.config.imgsz, context.trainer_options).predict_records(records)

        samples = (sample_evenly(records, ANCHOR_IMAGE_COUNT) for records in (renders, photos))
        return TeacherAnchor(teacher, predict_records, *samples)

    def _create_trial_trainer(self, stage: Stage) -> StageTrainer:
        context, stage = self.context, select_view_scale(stage, self.context)
        loader = context.build_loader(stage, 0, self._create_placeholder_labels())
        criterion_class = partial(create_criterion, context.inputs, loader)
        return StageTrainer(context.inputs.initial_model, stage, 1000, loader, context.trainer_options, criterion_class)

    def _select_batch_size(self) -> int:
        """Return the batch that fills `batch_memory` on each device. It is measured once for each stage of the run."""
        stage, context, world_size = self.stage, self.context, self.context.distributed.world_size

        def measure_bytes(size: int) -> int:
            trial_stage = stage.model_copy(update={"batch": size * world_size})
            return measure_peak_bytes(partial(self._create_trial_trainer, trial_stage), context.device)

        if stage.name not in context.batch_sizes:
            available_bytes = torch.cuda.mem_get_info(context.device)[0] + torch.cuda.memory_reserved(context.device)
            image_count = self._get_first_stream_sizes()[0] // world_size
            size = select_batch_size(measure_bytes, (stage.batch_memory or 1) * available_bytes, image_count)
            context.batch_sizes[stage.name] = size * world_size
        return context.batch_sizes[stage.name]

    def _time_steps(self, duration_seconds: float) -> StageCost:
        stage, context, config = self.stage, self.context, self.context.config
        step_seconds = measure_step_seconds(self._create_trial_trainer(stage), duration_seconds)
        val, streams = context.inputs.splits.val, context.inputs.splits.streams
        scored_domains = ["source", "target", "target"] if stage.uses_teacher else ["source", "target"]
        scored_records = [record for domain in scored_domains for record in val[domain]]
        pass_count = sum(context.inputs.tiling.count_passes(val[domain], domain) for domain in scored_domains)
        decoded_records = [record for name in stage.streams for record in streams[name]] + scored_records
        sample = sample_evenly(decoded_records, 8)
        start_time = time.perf_counter()
        for record in sample:
            with suppress(YolonsaError):  # reported when the image is used
                read_image(record.image, config.imgsz)
        decode_seconds = (time.perf_counter() - start_time) / len(sample) / torch.get_num_threads()
        if config.time:  # a short run does not reach every image
            decoded_records = decoded_records[: int(3600 * config.time / step_seconds * stage.batch)]
        image_seconds = INFERENCE_TIME_FRACTION * step_seconds / stage.batch
        file_count = sum(1 for _ in groupby(get_file_path(record.image) for record in decoded_records))
        overhead_seconds = decode_seconds * file_count + image_seconds * pass_count + SAVE_SECONDS
        training_file_count = max(0, file_count - len(scored_records))
        return StageCost(step_seconds, image_seconds, overhead_seconds, decode_seconds * training_file_count)

    def _create_placeholder_labels(self) -> list[Record]:
        """Give the unlabelled images the boxes of labelled ones, since a step's duration grows with its box count."""
        streams = self.context.inputs.splits.streams
        labelled_records = cycle(streams.get("labelled") or streams.get("source", []))
        return [
            replace(labelled, image=unlabelled.image)
            for unlabelled, labelled in zip(streams.get("unlabelled", []), labelled_records, strict=False)
        ]

    def _load_pseudo_labelled_records(self, state: PipelineState, directory: StageDirectory) -> list[Record] | None:
        if not state.labelling or not self.stage.uses_labeller_labels:
            return None
        labeller, labels = state.labelling
        damaged_images, distributed = set(labels.labeller_state.get(DAMAGED_IMAGES_KEY, ())), self.context.distributed
        if self.stage.refines_labels:
            stored_state = distributed.run_and_broadcast(partial(directory.load_state, "labels"))
            if stored_state is None:
                refined_labels = labeller.refine_labels(labels, state.detector)
                stored_state = distributed.run_and_broadcast(refined_labels.state_dict)
                if distributed.is_main_process:
                    directory.save_state("labels", stored_state)
            labels = PseudoLabels.from_state_dict(stored_state)
        return [record for record in labels.to_records() if get_file_path(record.image) not in damaged_images]

    def _skip_training(self, detector: Detector, directory: StageDirectory) -> StageOutput:
        name, scores = self.stage.name, self._score_domains(deepcopy(detector).to(self.context.device), directory)
        note = f"Stage '{name}' got no pseudo-labels and has no labelled images, so it left the weights unchanged."
        result = StageResult(name, 0, 0.0, False, *scores)
        return StageOutput(detector.state_dict(), result, [{"stage": name, "step": 0, "seconds": 0.0}], [note])

    def _score_domains(self, detector: Detector, directory: StageDirectory) -> tuple[Score | None, Score | None]:
        """Return the source and target scores, and store the target's detections."""
        output_path = directory.path / "evaluations" / f"{self.stage.name}.npz"
        return self._score_detector(detector, "source"), self._score_detector(detector, "target", output_path)

    def _evaluate_stage(self, trainer: StageTrainer, loader: BatchLoader, directory: StageDirectory) -> StageResult:
        name, teacher, student_score = self.stage.name, trainer.ema.model, None
        source_score, target_score = self._score_domains(teacher, directory)
        if self.stage.uses_teacher:
            student = deepcopy(teacher)  # in eval mode, and without the training-time kernels
            student.load_state_dict(trainer.model.state_dict())
            student_score = self._score_detector(student, "target")
        save_training_samples(trainer.criterion, loader.get_batch(0).to(trainer.device), directory.path / "pictures")
        return StageResult(name, trainer.step, trainer.seconds, False, source_score, target_score, student_score)

    def _score_detector(self, detector: Detector, domain: str, output_path: Path | None = None) -> Score | None:
        records, config = self.context.inputs.splits.val[domain], self.context.config
        if not records:
            return None
        evaluation = evaluate_detector(
            detector, records, config.imgsz, config.metric, config.amp, self.stage.max_det, domain
        )
        if output_path:
            evaluation.save(output_path)
        return evaluation.score


def _has_pseudo_labels(records: list[Record], stage: Stage) -> bool:
    """Return whether any box scores enough to be a target, or an ignored region, at the lowest possible threshold."""
    min_score = stage.pseudo_band * (MIN_THRESHOLD if stage.pseudo_conf is None else stage.pseudo_conf)
    return any(record.scores is not None and (record.scores >= min_score).any() for record in records)
