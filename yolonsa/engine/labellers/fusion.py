"""Selection, renumbering and fusion of the scored boxes that several labellers predict for the same images."""

from collections.abc import Mapping
from functools import reduce
from itertools import batched

import numpy as np

from yolonsa.adaptation.pseudo_labels import apply_fast_nms, fuse_boxes
from yolonsa.datasets.loading.batches import pad_boxes
from yolonsa.datasets.records import Record

CHUNK_SIZE = 8  # images fused at once; memory grows with the square of their box count


def map_classes(records: list[Record], class_map: Mapping[int, int]) -> list[Record]:
    """Keep the scored boxes whose class is a key of `class_map`, and give each the mapped class."""
    mapped_records = []
    for record in records:
        assert record.scores is not None
        mask = np.isin(record.classes, list(class_map))
        classes = np.array([class_map[index] for index in record.classes[mask].tolist()], np.int16)
        mapped_records.append(Record(record.image, record.boxes[mask], classes, False, record.scores[mask]))
    return mapped_records


def fuse_records(predictions: list[list[Record]]) -> list[Record]:
    """Fuse one or more predictions for the same images with `fuse_boxes`, after removing each one's duplicates."""
    fused_records = []
    for chunk in batched(zip(*predictions, strict=True), CHUNK_SIZE, strict=False):
        unit_sizes = np.ones((len(chunk), 2), np.float32)
        padded = [apply_fast_nms(pad_boxes(records, unit_sizes)) for records in zip(*chunk, strict=True)]
        boxes = reduce(fuse_boxes, padded)
        for index, mask in enumerate(boxes.objects):
            xyxy, classes, scores = (
                tensor[index, mask].numpy() for tensor in (boxes.xyxy, boxes.classes, boxes.scores)
            )
            fused_records.append(Record(chunk[index][0].image, xyxy, classes.astype(np.int16), False, scores))
    return fused_records


def concatenate_boxes(predictions: list[list[Record]]) -> list[Record]:
    """Join predictions of disjoint classes for the same images."""
    joined_records = []
    for records in zip(*predictions, strict=True):
        boxes, classes, scores = (
            np.concatenate([getattr(record, name) for record in records]) for name in ("boxes", "classes", "scores")
        )
        joined_records.append(Record(records[0].image, boxes, classes, False, scores))
    return joined_records
