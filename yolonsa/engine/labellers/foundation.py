"""The foundation labeller: a detection head trained on a frozen ViT's features of the labelled images."""

import math
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from yolonsa.adaptation.criterion import TrainingCriterion
from yolonsa.adaptation.pseudo_labels import apply_fast_nms, extract_detections, fuse_boxes
from yolonsa.adaptation.similarity_rescoring import pool_roi_embeddings, rescore_by_similarity
from yolonsa.boxes import Boxes
from yolonsa.datasets.loading.batches import pad_boxes
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.detectors.architectures.foundation import LabellerHead
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.acceleration.devices import autocast
from yolonsa.engine.inference.predictor import evaluate_detector
from yolonsa.engine.labellers.evidence import compute_separability
from yolonsa.engine.labellers.feature_cache import FeatureBatch, FeatureLoader, move_features_to_device
from yolonsa.engine.labellers.foundation_features import CHUNK_SIZE, FeatureExtractor
from yolonsa.engine.labellers.models import DetectorModel
from yolonsa.engine.labellers.protocol import Labeller, LabellerContext, LabellingResult, PseudoLabels
from yolonsa.engine.labellers.scale_search import SCALE_STEP, select_label_scales
from yolonsa.engine.training.callbacks import train_with_callbacks
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.engine.training.trainer import StageTrainer, measure_step_seconds
from yolonsa.errors import YolonsaError
from yolonsa.reporting.progress import track_progress
from yolonsa.schemes import Stage

MAX_VIEW_COUNT, MAX_IMAGE_COUNT = 4000, 20_000
MAX_VIEWS_PER_IMAGE = 8
PROBE_CHUNK_COUNT = 3
SUFFICIENT_VIEW_COUNT = 400
NO_RESCORING_OBJECT_COUNT = 50  # labelled target objects of a class at which its rescoring weight reaches 0

BoxPredictor = Callable[[list[Record], FeatureBatch], Boxes]  # returns boxes as fractions of each image


class HeadCriterion(TrainingCriterion):
    """The detection loss on cached features, which are already augmented."""

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the scalar loss terms of a `FeatureBatch`."""
        with self.autocast():
            losses = self.student.losses(self.run_student(batch.features), batch.boxes)
        return {f"loss/{term}": value for term, value in losses.items()}


class FoundationLabeller(Labeller):
    """Trains a head on features of augmented views, and rescores its boxes by similarity to the labelled objects."""

    def __init__(self, stage: Stage, context: LabellerContext) -> None:
        super().__init__(stage, context)
        if "unlabelled" not in stage.streams or len(stage.streams) == 1:
            raise YolonsaError(f"Stage '{stage.name}' needs the unlabelled stream, and source or labelled.")
        self.device, self.amp = context.trainer_options.device, context.trainer_options.amp

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.stage, self.context)

    @override
    def plan_stage(self, budget_seconds: float | None, detector_image_seconds: float) -> tuple[Stage, float]:
        stage, streams, extractor = self.stage, self.context.streams, self._extractor
        extractor.encode_views(0)  # warm-up
        start_time = time.perf_counter()
        chunk = extractor.encode_views(1)
        world_size = self.context.distributed.world_size
        encode_seconds = (time.perf_counter() - start_time) / CHUNK_SIZE / world_size
        step_seconds = measure_step_seconds(self._create_trainer([chunk], 1000), 0.5)
        image_seconds = (
            encode_seconds + (step_seconds / stage.batch / 2 + SCALE_STEP**2 * detector_image_seconds) / world_size
        )

        image_count = min(len(streams["unlabelled"]), MAX_IMAGE_COUNT)
        labelled_count = sum(len(streams[name]) for name in extractor.loader.stream_batch_sizes)
        view_count = min(MAX_VIEW_COUNT, MAX_VIEWS_PER_IMAGE * labelled_count)
        if budget_seconds:
            view_seconds = encode_seconds + step_seconds * (stage.epochs or 1) / stage.batch
            # An undertrained head gives useless labels, so training gets up to half of a short budget.
            training_seconds = min(
                max(0.3 * budget_seconds, SUFFICIENT_VIEW_COUNT * view_seconds), 0.5 * budget_seconds
            )
            image_count = min(image_count, int((budget_seconds - training_seconds) / image_seconds))
            view_count = min(view_count, int((budget_seconds - image_count * image_seconds) / view_seconds))
        view_capacity = int(stage.foundation_gb * 2**30 / (1.1 * chunk.features.nbytes)) * CHUNK_SIZE
        view_count = CHUNK_SIZE * max(1, min(stage.foundation_views or view_count, view_capacity) // CHUNK_SIZE)
        image_count = stage.foundation_photos or max(CHUNK_SIZE, image_count)
        steps = stage.steps or math.ceil((stage.epochs or 1) * view_count / stage.batch)
        planned_values = {
            "foundation": extractor.model_name,
            "foundation_views": view_count,
            "foundation_photos": image_count,
            "steps": steps,
        }
        estimated_seconds = view_count * encode_seconds + image_count * image_seconds + steps * step_seconds
        return stage.model_copy(update=planned_values), estimated_seconds

    def measure_separability(self) -> float | None:
        """Return `compute_separability` of the labelled objects' features, on a few of the views that it trains on."""
        chunks = self._extractor.load_view_chunks(range(PROBE_CHUNK_COUNT))
        classes, embeddings = self._collect_exemplars(chunks)
        object_counts = torch.tensor([int(chunk.boxes.objects.sum()) for chunk in chunks])
        return compute_separability(embeddings, classes, torch.arange(len(chunks)).repeat_interleave(object_counts))

    def _collect_exemplars(self, chunks: list[FeatureBatch]) -> tuple[Tensor, Tensor]:
        """Return the (M,) classes and (M, D) embeddings of the labelled objects in `chunks`."""
        patch_size = self._extractor.encoder.patch_size
        return (
            torch.cat([chunk.boxes.classes[chunk.boxes.objects] for chunk in chunks]),
            torch.cat([pool_roi_embeddings(chunk.features, chunk.boxes, patch_size) for chunk in chunks]),
        )

    @override
    def count_epochs(self) -> float:
        return (self.stage.steps or 1) * self.stage.batch / (self.stage.foundation_views or 1)

    @override
    def label_images(self, directory: StageDirectory, emit_event: EventEmitter) -> LabellingResult:
        stage, distributed = self.stage, self.context.distributed
        chunk_indices = range((stage.foundation_views or CHUNK_SIZE) // CHUNK_SIZE)

        def fill_cache(indices: Sequence[int]) -> list[None]:
            self._extractor.load_view_chunks(indices)
            return []

        def train_head() -> tuple[Detector, tuple[Tensor, Tensor], int, list[dict[str, Any]], list[str]]:
            chunks = self._extractor.load_view_chunks(chunk_indices)
            trainer = self._create_trainer(move_features_to_device(chunks, self.device), stage.steps or 1)
            train_with_callbacks(trainer, directory, self.context.save_seconds, emit_event)
            return trainer.ema.model.cpu(), self._collect_exemplars(chunks), trainer.step, trainer.rows, trainer.notes

        if distributed.world_size > 1:
            distributed.map_shards(fill_cache, chunk_indices)
        head, exemplars, step_count, rows, notes = distributed.run_and_broadcast(train_head)
        head.to(self.device)

        def predict_boxes(_: list[Record], batch: FeatureBatch) -> Boxes:
            with autocast(self.device, self.amp):
                boxes = extract_detections(head.candidates(head(batch.features)))
            return replace(boxes, xyxy=(boxes.xyxy / _get_image_scales(batch)).clamp(0, 1))

        records = sample_evenly(self.context.streams["unlabelled"], stage.foundation_photos or 1)
        labels = self._predict_and_rescore(records, predict_boxes, exemplars)
        return LabellingResult(labels, step_count, rows, notes)

    @override
    def refine_labels(self, labels: PseudoLabels, detector: Detector) -> PseudoLabels:
        # The detector resolves small objects and box edges better than ViT patches do.
        records = replace(labels, scores=labels.labeller_state["own_scores"]).to_records()
        scale = self.stage.limit_zoom(SCALE_STEP)
        if self.context.trained_detector:  # it may have trained on the source alone
            model = DetectorModel(detector, self.context.imgsz, self.context.trainer_options, self.context.distributed)
            scale = select_label_scales(model, records, self.stage)[1]
        imgsz = round(scale * self.context.imgsz)

        def predict_shard(shard: Sequence[Record]) -> list[Record]:
            evaluation = evaluate_detector(deepcopy(detector).to(self.device), list(shard), imgsz, amp=self.amp)
            return [
                Record(record.image, detections.boxes, detections.classes, False, detections.scores)
                for record, detections in zip(evaluation.records, evaluation.detections, strict=True)
            ]

        detections_by_image = {record.image: Record.create_without_predictions(record.image) for record in records}
        detections_by_image |= {
            record.image: record for record in self.context.distributed.map_shards(predict_shard, records)
        }

        def predict_boxes(chunk: list[Record], _: FeatureBatch) -> Boxes:
            unit_sizes = np.ones((len(chunk), 2), np.float32)
            detections = apply_fast_nms(pad_boxes([detections_by_image[record.image] for record in chunk], unit_sizes))
            return fuse_boxes(detections, pad_boxes(chunk, unit_sizes)).to(self.device)

        return self._predict_and_rescore(records, predict_boxes, labels.labeller_state["exemplars"])

    @torch.no_grad()
    def _predict_and_rescore(
        self, records: list[Record], predict_boxes: BoxPredictor, exemplars: tuple[Tensor, Tensor]
    ) -> PseudoLabels:
        """Label `records`. `exemplars` holds the (M,) classes and (M, D) embeddings of the labelled objects."""

        def predict_chunk(start: int) -> list[Tensor]:
            chunk = records[start : start + CHUNK_SIZE]
            batch = self._extractor.load_image_features(chunk).to(self.device)
            boxes = predict_boxes(chunk, batch)
            pixel_boxes = replace(boxes, xyxy=boxes.xyxy * _get_image_scales(batch))
            embeddings = pool_roi_embeddings(batch.features, pixel_boxes, self._extractor.encoder.patch_size)
            mask = boxes.objects
            tensors = (mask.sum(1), boxes.xyxy[mask], boxes.classes[mask], boxes.scores[mask], embeddings)
            return [tensor.cpu() for tensor in tensors]

        chunk_results = self.context.distributed.map_shards(
            lambda starts: list(map(predict_chunk, track_progress(starts, "labelling batches of images", len(starts)))),
            range(0, len(records), CHUNK_SIZE),
        )
        counts, xyxy, classes, raw_scores, embeddings = map(torch.cat, zip(*chunk_results, strict=True))
        scores = raw_scores
        if self.stage.foundation_rescore:
            scores = rescore_by_similarity(raw_scores, classes, embeddings, *exemplars)
            scores = scores.lerp(raw_scores, self._compute_raw_score_weights()[classes])
        labeller_state = {"own_scores": raw_scores, "exemplars": exemplars}
        return PseudoLabels([record.image for record in records], counts, xyxy, classes, scores, labeller_state)

    def _compute_raw_score_weights(self) -> Tensor:
        """Return (classes,) weights from 0 to 1. Labelled target objects reduce false positives more than rescoring."""
        records = self.context.streams.get("labelled", []) if "labelled" in self.stage.streams else []
        classes = [index for record in records for index in record.classes.tolist() if index >= 0]
        counts = torch.tensor(classes, dtype=torch.long).bincount(minlength=len(self.context.names))
        return (counts / NO_RESCORING_OBJECT_COUNT).clamp(max=1)

    def _create_trainer(self, chunks: list[FeatureBatch], steps: int) -> StageTrainer:
        encoder, seed = self._extractor.encoder, self._extractor.seed
        torch.default_generator.manual_seed(seed)
        head = LabellerHead(self.context.names, encoder.channels, encoder.patch_size)
        loader = FeatureLoader(chunks, {"views": self.stage.batch}, seed)
        stage = self.stage.model_copy(update={"freeze": []})
        return StageTrainer(head, stage, steps, loader, self.context.trainer_options, HeadCriterion)


def _get_image_scales(batch: FeatureBatch) -> Tensor:
    """Return (B, 1, 4) factors that convert boxes from fractions of each image to input pixels."""
    return batch.boxes.xyxy[..., 2:].repeat(1, 1, 2)
