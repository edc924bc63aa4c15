"""Accuracy and speed of `tile=` on photos joined 4 x 4 from a target's val images. Prints Markdown.

    python benchmarks/tiling.py cars.yaml yolov5nu.pt accuracy sahi scaling

accuracy: AP50 of the separate images, and of the joined photos without and with tiles.
sahi: seconds per photo against SAHI (`pip install sahi`), with the same weights, tiles and threshold.
scaling: seconds of `predict` from the command line and from Python, for 1 and for 10 photos.

Times are CPU seconds on one thread.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np
import torch

import yolonsa
from yolonsa.constants import PAD_VALUE
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.io.images import read_image, read_image_size
from yolonsa.datasets.io.tiles import TILE_OVERLAP, compute_tile_grid
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.selection import select_scored_records
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.inference.predictor import create_torch_backend, evaluate_backend

GRID_SIZE, CELL_WIDTH, CONF, IOU = 4, 640, 0.25, 0.6


def join_images(records: list[Record], path: Path) -> Record:
    """Write the images of `records` to `path` as one grid, each with a long side of `CELL_WIDTH`."""
    images = [read_image(record.image, CELL_WIDTH) for record in records]
    cell_height = max(len(image) for image in images)
    photo, boxes = np.full((GRID_SIZE * cell_height, GRID_SIZE * CELL_WIDTH, 3), PAD_VALUE, np.uint8), []
    for index, (record, image) in enumerate(zip(records, images, strict=True)):
        left, top = index % GRID_SIZE * CELL_WIDTH, index // GRID_SIZE * cell_height
        photo[top : top + image.shape[0], left : left + image.shape[1]] = image
        boxes.append((record.boxes * (2 * image.shape[1::-1]) + [left, top] * 2) / (2 * photo.shape[1::-1]))
    cv2.imwrite(str(path), photo[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
    return Record(str(path), np.vstack(boxes).astype(np.float32), np.hstack([record.classes for record in records]))


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the CPU seconds of one call, with those of its child processes."""
    start_time = time.process_time() + sum(os.times()[2:4])
    function()
    return time.process_time() + sum(os.times()[2:4]) - start_time


def report_accuracy(options: argparse.Namespace, separate: list[Record], joined: list[Record]) -> None:
    """Print the AP50 of each form of the same images."""
    backend = create_torch_backend(load_detector(options.model)[0], options.imgsz)
    print(f"| {len(separate)} images | AP50 | AP50-95 |\n|---|---|---|")
    for title, records, tile in (
        ("separate", separate, False),
        ("joined", joined, False),
        (f"joined, `tile={options.tile}`", joined, options.tile),
    ):
        # A joined photo may have as many detections as its parts.
        max_det = 100 * len(separate) // len(records)
        score = evaluate_backend(backend.override_tile(tile), records, max_det=max_det).score
        print(f"| {title} | {score.ap50:.1f} | {score.ap50_95:.1f} |", flush=True)


def report_sahi(options: argparse.Namespace, path: str) -> None:
    """Print the median time from the file to merged boxes, with the model loaded. The calls are interleaved."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.slicing import get_slice_bboxes

    tile, size = options.tile, read_image_size(path)
    overlaps = {"overlap_height_ratio": TILE_OVERLAP, "overlap_width_ratio": TILE_OVERLAP}
    corners = compute_tile_grid(size, (tile, tile)).tolist()
    if corners != get_slice_bboxes(*size, slice_height=tile, slice_width=tile, **overlaps):
        raise SystemExit("SAHI's tiles differ from yolonsa's.")
    peer = AutoDetectionModel.from_pretrained(
        "ultralytics", str(options.model), confidence_threshold=CONF, device="cpu", image_size=options.imgsz
    )
    predictor = yolonsa.Predictor(options.model, tile=tile, imgsz=options.imgsz, conf=CONF, device="cpu")
    functions = {
        "yolonsa": lambda: next(iter(predictor(path))).boxes,
        "SAHI": lambda: get_sliced_prediction(path, peer, tile, tile, verbose=0, **overlaps).object_prediction_list,
    }
    box_counts = {name: len(function()) for name, function in functions.items()}  # also the warm-up
    rows = [[measure_seconds(function) for function in functions.values()] for _ in range(options.repeats)]
    print(f"| {size[1]} x {size[0]} pixels, {len(corners)} tiles | seconds | range | boxes |\n|---|---|---|---|")
    for name, seconds in zip(functions, zip(*rows, strict=True), strict=True):
        time_range = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {name} | {statistics.median(seconds):.2f} | {time_range} | {box_counts[name]} |", flush=True)


def report_scaling(options: argparse.Namespace, paths: list[str], directory: Path) -> None:
    """Print the time of `predict`, loading the model included."""
    keys = {"model": options.model, "tile": options.tile, "imgsz": options.imgsz, "save": False, "project": directory}
    print("| photos | command | Python |\n|---|---|---|")
    for count in (1, 10):
        (list_path := directory / f"{count}.txt").write_text("\n".join(paths[:count]))
        arguments = [f"{key}={value}" for key, value in (keys | {"source": list_path}).items()]
        command = [sys.executable, "-m", "yolonsa", "predict", *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        command_seconds = measure_seconds(partial(subprocess.check_output, command, env=environment))
        python_seconds = measure_seconds(partial(yolonsa.predict, source=list_path, **keys))
        print(f"| {len(paths[:count])} | {command_seconds:.1f} | {python_seconds:.1f} |", flush=True)


def main(options: argparse.Namespace, directory: Path) -> None:
    """Join the images, and run each requested measurement."""
    data = load_data(options.data, None, None, load_detector(options.model)[0].names)
    records = select_scored_records(data, None).val["target"]
    groups = [list(group) for group in batched(records, GRID_SIZE**2, strict=False) if len(group) == GRID_SIZE**2]
    groups = groups[: options.photos]
    joined = [join_images(group, directory / f"{index}.jpg") for index, group in enumerate(groups)]
    if "accuracy" in options.measurements:
        report_accuracy(options, [record for group in groups for record in group], joined)
    if "sahi" in options.measurements:
        report_sahi(options, joined[0].image)
    if "scaling" in options.measurements:
        report_scaling(options, [record.image for record in joined], directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("model", type=Path)
    parser.add_argument("measurements", nargs="+", choices=["accuracy", "sahi", "scaling"])
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--photos", type=int, help="the number of joined photos; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    # Ultralytics would otherwise reset the thread count.
    with TemporaryDirectory() as temporary_directory, patch("torch.set_num_threads"):
        main(parser.parse_args(), Path(temporary_directory))
