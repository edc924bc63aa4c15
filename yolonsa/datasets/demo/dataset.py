"""The embedded dataset: seeded scenes of workers, in two looks, with VW-PPE's classes."""

from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from random import Random

import cv2
import numpy as np
import yaml
from filelock import FileLock
from numpy.typing import NDArray

from yolonsa import files
from yolonsa.datasets.demo.scenery import HEIGHT, SUPERSAMPLING, WIDTH, apply_camera_effects, draw_background, draw_prop
from yolonsa.datasets.demo.workers import CLASS_NAMES, PERSON, Worker
from yolonsa.errors import build_unknown_name_error

DRAWING_VERSION = 2  # increment when the images change, to invalidate cached datasets
_MIN_BOX_SIZE = 6  # pixels; smaller visible parts are not labelled


def draw_scene(seed: str, is_dusk: bool) -> tuple[NDArray[np.uint8], str]:
    """Return (HEIGHT, WIDTH, 3) RGB pixels and their YOLO label text. Boxes enclose the visible pixels."""
    rng = Random(seed)
    painter = draw_background(rng, is_dusk)
    count = rng.choices(range(5), [1, 12, 22, 20, 5])[0]
    x_positions = [(slot + rng.uniform(0.25, 0.75)) * WIDTH / count for slot in range(count)]
    heights = sorted(rng.triangular(80, 330 - 40 * count, 115) for _ in x_positions)
    for worker_index, (x, height) in enumerate(zip(rng.sample(x_positions, count), heights, strict=True)):
        hip = max(0.58 * height + rng.uniform(2, 25), HEIGHT * rng.uniform(0.85, 1.02) - 0.45 * height)
        Worker(painter, rng, (x, hip), height / 100, 1 + worker_index * len(CLASS_NAMES), is_dusk).draw()
    for _ in range(rng.randint(0, 2)):
        draw_prop(painter, rng, HEIGHT + rng.uniform(0, 10))
    return apply_camera_effects(painter.canvas, rng, is_dusk), "".join(
        _format_labels(cv2.extractChannel(painter.canvas, 3), count)
    )


def _format_labels(instance_ids: NDArray[np.uint8], worker_count: int) -> Iterator[str]:
    for first_id in range(1, 1 + worker_count * len(CLASS_NAMES), len(CLASS_NAMES)):
        for index in range(len(CLASS_NAMES)):
            mask = cv2.inRange(instance_ids, first_id if index == PERSON else first_id + index, first_id + index)
            left, top, width, height = (side / SUPERSAMPLING for side in cv2.boundingRect(mask))
            if min(width, height) >= _MIN_BOX_SIZE:
                box = np.array([left + width / 2, top + height / 2, width, height]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
                yield f"{index} {' '.join(f'{value:.5f}' for value in box)}\n"


def draw_dataset(
    output_directory: Path,
    source_train: int = 1000,
    source_val: int = 100,
    target_train: int = 120,
    target_val: int = 100,
    seed: int = 0,
) -> Path:
    """Write both domains in YOLO layout, and return the path of their data file, which is written last."""
    content: dict[str, object] = {"names": CLASS_NAMES, "drawn": True}
    for domain, counts in (("source", (source_train, source_val)), ("target", (target_train, target_val))):
        splits = {split: count for split, count in zip(("train", "val"), counts, strict=True) if count}
        for split, count in splits.items():
            images, labels = (output_directory / domain / kind / split for kind in ("images", "labels"))
            images.mkdir(parents=True, exist_ok=True)
            labels.mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels, rows = draw_scene(f"{seed} {domain} {split} {index}", is_dusk=domain == "target")
                quality = [cv2.IMWRITE_JPEG_QUALITY, 92 if domain == "source" else 60]
                name = f"{split}_{index:05d}"
                cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), quality)[1].tofile(images / f"{name}.jpg")
                (labels / f"{name}.txt").write_text(rows, encoding="utf-8")
        if splits:
            content[domain] = {"path": domain, "names": list(CLASS_NAMES), "val": []} | {
                split: f"images/{split}" for split in splits
            }
    files.write_text(output_directory / "data.yaml", yaml.safe_dump(content, sort_keys=False))
    return output_directory / "data.yaml"


def get_cached_dataset(settings: dict[str, int]) -> Path:
    """Return the cache directory of `draw_dataset(**settings)`, which is drawn on first use."""
    valid_keys = list(signature(draw_dataset).parameters)[1:]
    for key in settings.keys() - valid_keys:
        raise build_unknown_name_error("draw key", key, valid_keys)
    name = "-".join([f"v{DRAWING_VERSION}", *(f"{key}{value}" for key, value in sorted(settings.items()))])
    output_directory = files.get_cache_directory("demo") / name
    with FileLock(f"{output_directory}.lock"):
        if not (output_directory / "data.yaml").exists():
            draw_dataset(output_directory, **settings)
    return output_directory
