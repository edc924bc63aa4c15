"""The share of `time=` that the evidence and the report need."""

import time

from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.engine.inference.predictor import read_frames
from yolonsa.engine.pipeline.evidence.label_free import PREVIEW_IMAGE_COUNT
from yolonsa.engine.pipeline.evidence.score_sample import MAX_CANDIDATE_COUNT
from yolonsa.engine.pipeline.run_context import RunInputs

# Allowances for one CPU core, above the durations that benchmarks/evidence.py measures.
PAGE_SECONDS = 3.0
VAL_IMAGE_SECONDS = 0.003
CLASS_BOOTSTRAP_SECONDS = 0.1
SHOWN_IMAGE_COUNT = 40  # as examples and crops
TIMED_IMAGE_COUNT = 2


def estimate_evidence_seconds(inputs: RunInputs, image_seconds: float) -> float:
    """Return the duration of the work after the last stage, given the detector's inference time for one image."""
    val_images = [record.image for record in inputs.splits.val["target"]]
    photos, start_time = val_images or inputs.splits.unscored_images, time.perf_counter()
    frames = list(read_frames(sample_evenly(photos, TIMED_IMAGE_COUNT), inputs.config.imgsz, inputs.tiling.tile))
    decode_seconds = (time.perf_counter() - start_time) / max(1, len(frames))
    if val_images:
        seconds = VAL_IMAGE_SECONDS * len(photos) + CLASS_BOOTSTRAP_SECONDS * len(inputs.initial_model.names)
        return PAGE_SECONDS + seconds + min(len(photos), SHOWN_IMAGE_COUNT) * decode_seconds
    preview_count = PREVIEW_IMAGE_COUNT if inputs.tiling.tile else min(len(photos), PREVIEW_IMAGE_COUNT)
    decoded_count = min(len(photos), PREVIEW_IMAGE_COUNT) + min(len(photos), MAX_CANDIDATE_COUNT)
    return PAGE_SECONDS + 2 * preview_count * image_seconds + decoded_count * decode_seconds
