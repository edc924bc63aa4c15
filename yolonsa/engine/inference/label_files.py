"""Writes detections as YOLO or COCO labels."""

import json
from pathlib import Path
from typing import Any

import torch
from torchvision.ops import box_convert

from yolonsa.datasets.io.images import read_image_size
from yolonsa.datasets.labels.marks import COCO_CHECKSUM_KEY, compute_coco_checksum, mark_yolo_text
from yolonsa.evaluation.matching import Detections
from yolonsa.files import write_text

COCO_FORMAT_VERSION = 1
DATASET_DESCRIPTION = "Model-labelled by yolonsa label: correct these boxes before trusting them."


def format_yolo_labels(detections: Detections) -> str:
    """Return one row for each detection: class index, then normalised centre x, centre y, width and height."""
    boxes = box_convert(torch.from_numpy(detections.boxes), "xyxy", "cxcywh")
    rows = zip(detections.classes.tolist(), boxes.tolist(), strict=True)
    return "".join(f"{index} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for index, (x, y, w, h) in rows)


def write_yolo_dataset(directory: Path, names: list[str], labels: dict[str, Detections]) -> None:
    """Write checksummed label files under `directory`/labels, with a classes.txt in each subdirectory.

    An image without detections gets no file, because an empty file would mean verified background.

    Args:
        directory: The dataset's directory.
        names: The class names.
        labels: The detections of each image, by its path relative to `directory`, which starts with "images/".
    """
    paths = [(directory / "labels" / image.removeprefix("images/")).with_suffix(".txt") for image in labels]
    for label_directory in {directory / "labels", *(path.parent for path in paths)}:
        write_text(label_directory / "classes.txt", "".join(f"{name}\n" for name in names))
    for path, detections in zip(paths, labels.values(), strict=True):
        if len(detections.classes):
            path.write_text(mark_yolo_text(format_yolo_labels(detections)), "ascii")


def write_coco_dataset(path: Path, names: list[str], labels: dict[str, Detections]) -> None:
    """Write a COCO file with a checksum for each image. `labels` is as in `write_yolo_dataset`, beside `path`."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (image, detections) in enumerate(labels.items(), 1):
        (height, width), start_index = read_image_size(str(path.parent / image)), len(annotations)
        boxes = box_convert(torch.from_numpy(detections.boxes * [width, height, width, height]), "xyxy", "xywh")
        rows = zip(boxes.tolist(), detections.classes.tolist(), detections.scores.tolist(), strict=True)
        for xywh, class_index, score in rows:
            box = [round(value, 2) for value in xywh]
            row = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_index + 1, "bbox": box}
            annotations.append(row | {"area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(score, 4)})
        checksum = compute_coco_checksum((row["category_id"], row["bbox"]) for row in annotations[start_index:])
        entry = {"id": image_id, "file_name": image.removeprefix("images/"), "width": width, "height": height}
        images.append(entry | {COCO_CHECKSUM_KEY: checksum})
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(names, 1)]
    info = {"description": DATASET_DESCRIPTION, "version": str(COCO_FORMAT_VERSION)}
    content = {"info": info, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
    write_text(path, json.dumps(content))
