"""Time a run's evidence and report, and check the forecast of AP50's interval against the bootstrap.

python benchmarks/evidence.py time 50 500
python benchmarks/evidence.py margin runs/*/evaluations/*.npz
"""

import logging
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import yolonsa
from yolonsa.evaluation.intervals import RESAMPLE_COUNT, compute_weighted_ap50, forecast_ap50_margin
from yolonsa.evaluation.label_free import estimate_object_counts
from yolonsa.evaluation.scorer import Evaluation

SCHEME = """
description: Two stages, so that the second has a baseline.
stages: [{name: first, streams: {source: 1}, steps: 2}, {name: second, streams: {source: 1}, steps: 2}]
"""
SAMPLE_IMAGE_COUNT, SAMPLE_COUNT = 100, 5


class EvidenceTimer(yolonsa.Callback):
    """Measures the process CPU time from the end of the last stage to the end of the run."""

    def on_stage_end(self, event: object) -> None:
        """Restart the measurement."""
        self.start_time = time.process_time()

    def on_run_end(self, result: object) -> None:
        """Store the duration in `seconds`."""
        self.seconds = time.process_time() - self.start_time


def write_images(directory: Path, image_count: int, has_labels: bool) -> None:
    """Write distinct 640 x 360 JPEG files, each optionally with 10 boxes of 5 classes."""
    random = np.random.default_rng([image_count, has_labels])
    directory.mkdir(parents=True)
    for index in range(image_count):
        image = cv2.resize(random.integers(0, 256, (18, 32, 3), np.uint8), (640, 360))
        cv2.imwrite(str(directory / f"{index}.jpg"), image)
        if has_labels:
            rows = [np.arange(10) % 5, random.uniform(0.3, 0.7, (10, 2)), random.uniform(0.03, 0.5, (10, 2))]
            np.savetxt(directory / f"{index}.txt", np.column_stack(rows), "%g")


def time_evidence(directory: Path, image_counts: list[int]) -> None:
    """Print the CPU seconds of runs with a negligible amount of training, for targets of `image_counts` photos."""
    logging.getLogger("yolonsa").setLevel(logging.ERROR)
    write_images(directory / "source", 8, has_labels=True)
    (directory / "data.yaml").write_text("names: [a, b, c, d, e]\nsource: {path: source, train: ., val: []}\n")
    (directory / "scheme.yaml").write_text(SCHEME)
    keys = {"data": directory / "data.yaml", "scheme": directory / "scheme.yaml", "project": directory / "runs"}
    keys |= {"model": "yolo11n.yaml", "imgsz": 64, "batch": 2, "device": "cpu"}
    for has_labels in (True, False):
        for image_count in image_counts:
            keys["target"] = directory / f"target-{has_labels}-{image_count}"
            write_images(keys["target"] / ("val" if has_labels else "train"), image_count, has_labels)
            start_time = time.process_time()
            yolonsa.train(**keys, callbacks=[timer := EvidenceTimer()])
            api_seconds, start_time = time.process_time() - start_time, get_child_seconds()
            arguments = [f"{key}={value}" for key, value in keys.items()]
            subprocess.run([sys.executable, "-m", "yolonsa", "train", *arguments], check=True, capture_output=True)
            print(
                f"{image_count:,} {'labelled' if has_labels else 'unlabelled'} photos: evidence and report "
                f"{timer.seconds:.1f} s; whole run {api_seconds:.1f} s in Python, "
                f"{get_child_seconds() - start_time:.1f} s by the CLI",
                flush=True,
            )


def get_child_seconds() -> float:
    """Return the CPU time of all finished child processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def check_margin(path: Path) -> None:
    """Print the forecasts from the scores and from the true counts, and the bootstrap's margin, for random photos."""
    evaluation, random, margins = Evaluation.load(path), np.random.default_rng(0), []
    image_count = min(SAMPLE_IMAGE_COUNT, len(evaluation.records))
    for _ in range(SAMPLE_COUNT):
        indices = random.permutation(len(evaluation.records))[:image_count]
        records, detections = (
            [rows[index] for index in indices] for rows in (evaluation.records, evaluation.detections)
        )
        weights = random.multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_COUNT // 2)
        ap50 = compute_weighted_ap50(Evaluation(evaluation.names, records, detections), weights)
        true_counts = [np.bincount(row.classes[row.classes >= 0], minlength=len(evaluation.names)) for row in records]
        counts = estimate_object_counts(detections, len(evaluation.names)), np.array(true_counts)
        forecasts = [forecast_ap50_margin(rows, image_count) or np.nan for rows in counts]
        margins.append((*forecasts, np.ptp(np.percentile(ap50, [2.5, 97.5])) / 2))
    text = "forecast {:.1f}, with true counts {:.1f}, bootstrap {:.1f}".format(*np.mean(margins, 0))
    print(f"{path}: AP50 {evaluation.score.ap50:.1f}, {image_count} photos: {text}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time", *counts] if counts:
            with tempfile.TemporaryDirectory() as temporary_directory:
                time_evidence(Path(temporary_directory), list(map(int, counts)))
        case ["margin", *paths] if paths:
            for argument in paths:
                check_margin(Path(argument))
        case _:
            sys.exit(__doc__)
