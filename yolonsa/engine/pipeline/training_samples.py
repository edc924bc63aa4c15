"""Run a stage's augmentations and teacher on one batch, and save the result as images."""

from pathlib import Path

import torch

from yolonsa.adaptation.criterion import TrainingCriterion
from yolonsa.datasets.loading.batches import Batch
from yolonsa.reporting.training_samples import SampleSheet, save_sample_sheet


def save_training_samples(criterion: TrainingCriterion, batch: Batch, output_directory: Path) -> None:
    """Write STAGE-VIEW.jpg for each view, STAGE-pseudo-labels.jpg, and STAGE-weights.jpg (NSA paper, figure 3)."""
    for name, sheet in _collect_sample_sheets(criterion, batch).items():
        save_sample_sheet(sheet, output_directory / f"{criterion.stage.name}-{name}.jpg")


@torch.no_grad()
def _collect_sample_sheets(criterion: TrainingCriterion, batch: Batch) -> dict[str, SampleSheet]:
    inputs = criterion.prepare_inputs(batch)
    images, boxes = batch.images.permute(0, 3, 1, 2) / 255, inputs.augmentation_input.boxes
    sheets = {name: SampleSheet(view.images, view.boxes) for name, view in inputs.views.items()}
    if "unlabelled" in criterion.stage.streams:
        unlabelled = slice(criterion.labelled_count, None)
        sheets["pseudo-labels"] = SampleSheet(images[unlabelled], boxes[unlabelled])
    if inputs.teacher_outputs is not None:
        teacher_features = criterion.teacher.model.maps(inputs.teacher_outputs).features[0]
        weights = criterion.build_consistency_criterion(inputs).compute_weights(teacher_features)
        heatmaps = [weights.foreground, weights.texture, weights.sampled]
        sheets["weights"] = SampleSheet(images[criterion.light_view_slice], boxes[criterion.light_view_slice], heatmaps)
    return sheets
