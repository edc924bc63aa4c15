"""Eq. 6 and 8 to 11 against reference loops."""

from itertools import product

import pytest
import torch

from yolonsa.adaptation.losses.pixel_weights import BACKGROUND, build_class_map, compute_pixel_weights
from yolonsa.boxes import PADDING, Boxes
from yolonsa.config import StageConfig
from yolonsa.constants import IGNORE

PAPER_CONFIG = StageConfig(texture_window=5, texture_bounds=[1.3, 1.6], texture_weights=[0, 0.1, 1], peak_window=3)
CELLS = list(product(range(10), range(14)))


def get_window(maps, row, column, side):
    radius = side // 2
    return maps[..., max(0, row - radius) : row + radius + 1, max(0, column - radius) : column + radius + 1]


@pytest.mark.parametrize("seed", range(3))
def test_class_map_selects_the_smallest_object_at_each_cell_centre(seed):
    torch.manual_seed(seed)
    corners = torch.rand(2, 6, 2) * torch.tensor([80, 50])
    classes = torch.tensor([[0, IGNORE, 1, PADDING, 2, 0], [PADDING, 2, IGNORE, IGNORE, 1, 0]])
    boxes = Boxes(torch.cat([corners, corners + 8 + 50 * torch.rand(2, 6, 2)], 2), classes, torch.ones(2, 6))
    actual = build_class_map(boxes, torch.empty(2, 1, 10, 14), (80, 112))
    for image, (row, column) in product(range(2), CELLS):
        covering = [
            ((right - left) * (bottom - top), class_index)
            for (left, top, right, bottom), class_index in zip(
                boxes.xyxy[image].tolist(), classes[image].tolist(), strict=True
            )
            if left <= 8 * column + 4 <= right and top <= 8 * row + 4 <= bottom and class_index != PADDING
        ]
        objects = sorted(box for box in covering if box[1] >= 0)
        assert actual[image, row, column] == (objects[0][1] if objects else IGNORE if covering else BACKGROUND)


def test_pixel_weights_match_reference_loop():
    torch.manual_seed(0)
    features, classes = torch.randn(2, 3, 10, 14), torch.randint(-2, 3, (2, 10, 14))
    valid_mask = torch.rand(2, 10, 14) < 0.8
    actual = compute_pixel_weights(features, classes, valid_mask, PAPER_CONFIG)
    assert actual.sampled.unique().tolist() == pytest.approx([0, 0.1, 1])
    for image, maps in enumerate(features):
        contrast = torch.zeros(10, 14)
        for cell in CELLS:
            contrast[cell] = (maps[:, *cell] - get_window(maps, *cell, 5).mean((1, 2))).abs().sum()  # Eq. 8
        contrast = (contrast - contrast.min()) / (contrast.max() - contrast.min())  # Eq. 9
        torch.testing.assert_close(actual.local_contrast[image], contrast)
        for cell in CELLS:
            foreground = float(classes[image][cell] >= 0 and valid_mask[image][cell])  # Eq. 6
            texture = (
                1.0
                if contrast[cell] > 1.6 * contrast.mean()
                else 0.1
                if contrast[cell] > 1.3 * contrast.mean()
                else 0.0
            )
            sampled = texture * foreground * float(contrast[cell] == get_window(contrast, *cell, 3).max())  # Eq. 11
            weights = [tensor[image][cell].item() for tensor in (actual.foreground, actual.texture, actual.sampled)]
            assert weights == pytest.approx([foreground, texture, sampled])


def test_constant_map_has_zero_contrast_and_weights():
    ones = torch.ones(1, 6, 6, dtype=torch.long)
    actual = compute_pixel_weights(torch.ones(1, 3, 6, 6), ones, ones.bool(), PAPER_CONFIG)
    assert not actual.local_contrast.any()
    assert not actual.sampled.any()


def test_class_map_does_not_depend_on_the_chunk_size(monkeypatch):
    torch.manual_seed(0)
    corners, reference = 50 * torch.rand(2, 30, 2), torch.zeros(2, 1, 8, 8)
    xyxy = torch.cat([corners, corners + torch.randint(10, 13, (2, 30, 2))], 2)
    boxes = Boxes(xyxy, torch.randint(-2, 3, (2, 30)), torch.ones(2, 30))
    expected = build_class_map(boxes, reference, (64, 64))
    monkeypatch.setattr("yolonsa.boxes.CPU_CHUNK_BYTES", 1)
    assert torch.equal(build_class_map(boxes, reference, (64, 64)), expected)
