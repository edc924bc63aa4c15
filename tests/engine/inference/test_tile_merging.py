"""The merge of tile detections, against a detector that reports exactly the visible part of each object."""

import cv2
import numpy as np
import pytest
import torch

from yolonsa.datasets.io.tiles import compute_tile_grid
from yolonsa.datasets.records import Record
from yolonsa.engine.inference.predictor import InferenceBackend, evaluate_backend
from yolonsa.engine.inference.tiling import merge_tile_detections
from yolonsa.evaluation.matching import Detections

HEIGHT, WIDTH, TILE = 300, 420, 100
CORNERS = compute_tile_grid((HEIGHT, WIDTH), (TILE, TILE))


def detect_visible_parts(boxes, classes, window, rng):
    origin, size = np.tile(window[:2], 2), np.tile(window[2:] - window[:2], 2)
    clipped = ((boxes - origin) / size).clip(0, 1).astype(np.float32)
    detections = Detections(clipped, np.int16(classes), rng.uniform(0.3, 1, len(boxes)).astype(np.float32))
    return detections.filter_by_mask((clipped[:, 2:] > clipped[:, :2]).all(1))


def merge_visible_parts(boxes, classes, seed, whole_count=0):
    """Return the merged boxes in pixels. The whole-image pass detects the first `whole_count` objects."""
    boxes, rng = np.reshape(boxes, (-1, 4)), np.random.default_rng(seed)
    tiles = [detect_visible_parts(boxes, classes, window, rng) for window in CORNERS]
    whole = detect_visible_parts(boxes[:whole_count], classes[:whole_count], np.array([0, 0, WIDTH, HEIGHT]), rng)
    merged = merge_tile_detections(whole, tiles, CORNERS)
    assert (np.diff(merged.scores) <= 0).all()
    return sorted((merged.boxes * ([WIDTH, HEIGHT] * 2)).round().tolist())


@pytest.mark.parametrize("size", [(300, 420), (100, 101), (40, 1000), (180, 260)])
def test_grid_covers_the_image_with_overlapping_tiles_of_one_size(size):
    corners, counts = compute_tile_grid(size, (TILE, TILE)), np.zeros(size, int)
    for left, top, right, bottom in corners:
        counts[top:bottom, left:right] += 1
    assert counts.all() and (corners[:, 2:] - corners[:, :2] == np.minimum(size[::-1], TILE)).all()
    assert (np.diff(np.unique(corners[:, 0])) <= 0.8 * TILE).all() and len(np.unique(corners, axis=0)) == len(corners)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("boxes", "classes", "whole_count"),
    [
        ([[85, 85, 95, 95]], [0], 1),  # complete in four tiles
        ([[60, 10, 130, 40]], [0], 0),  # complete in neither of two tiles
        ([[60, 60, 130, 130]], [0], 0),  # across the corner of four tiles
        ([[10, 10, 400, 290]], [0], 1),  # larger than a tile
        ([[70, 10, 88, 30], [90, 10, 110, 30]], [0, 0], 2),  # neighbours in an overlap
        ([[82, 10, 98, 30], [82, 10, 98, 30]], [0, 1], 0),  # two classes in one box
        ([[50, 10, 140, 70], [84, 20, 96, 32]], [0, 0], 1),  # a small object in front of a large one
        ([], [], 0),
    ],
)
def test_each_object_gets_one_complete_box(boxes, classes, whole_count, seed):
    assert merge_visible_parts(boxes, classes, seed, whole_count) == sorted(boxes)


def test_default_detection_limit_applies_to_each_tile(tmp_path):
    cv2.imwrite(path := str(tmp_path / "photo.png"), np.zeros((HEIGHT, WIDTH), np.uint8))
    # Ten boxes with low scores in the middle of every input.
    candidates = torch.tensor([[22.0 + 5 * index, 50, 2, 2, 0.01] for index in range(10)]).T
    backend = InferenceBackend(["a"], TILE, lambda images: candidates.expand(len(images), -1, -1), tile=TILE)
    records = [Record(path, np.float32([[0, 0, 1, 1]]), np.int16([0]))]
    counts = [len(evaluate_backend(backend, records, max_det=limit).detections[0].scores) for limit in (None, 30)]
    assert counts == [10 * len(CORNERS), 30]
