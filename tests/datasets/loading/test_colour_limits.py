"""The user's limits hold in relighting and pasting."""

import cv2
import numpy as np
import pytest

from yolonsa.datasets.loading.colour_limits import ColourLimits
from yolonsa.datasets.loading.lighting import LightingTransfer
from yolonsa.datasets.loading.pasting import Cutout, paste_cutouts

ORANGE, GREY = (200, 120, 40), (120, 120, 120)


def relight_colour(colour, limits):
    """Return the HSV of `colour` before and after a dark blue cast."""
    image = np.full((8, 8, 3), colour, np.uint8)
    lighting = LightingTransfer(np.full((1, 8, 8, 1), 0.2, np.float32), np.float32([[[[0, 20, 90]] * 8] * 8]), limits)
    images = image, lighting.apply(image, np.random.default_rng(0))
    return [cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)[0, 0] for image in images]


def test_relighting_changes_each_component_by_at_most_its_limit():
    before, unlimited = relight_colour(ORANGE, ColourLimits())
    assert abs(unlimited[0] - before[0]) > 90 and unlimited[2] < 0.5 * before[2]
    _, limited = relight_colour(ORANGE, ColourLimits(0.05, 0.1, 0.2))
    assert abs(limited[0] - before[0]) == pytest.approx(18, abs=1)
    assert limited[1:] / before[1:] == pytest.approx([0.9, 0.8], abs=0.01)
    assert relight_colour(ORANGE, ColourLimits(hue=0))[1][[0, 2]] == pytest.approx([before[0], unlimited[2]], abs=1)


def test_limited_hue_leaves_grey_unsaturated():
    assert relight_colour(GREY, ColourLimits(hue=0))[1][1] == 0


@pytest.mark.parametrize("is_limited", [False, True])
def test_limits_of_zero_keep_the_size_and_colour_of_pasted_objects(is_limited):
    image, cutout = np.full((96, 96, 3), (0, 40, 160), np.uint8), Cutout(np.full((20, 20, 4), (*ORANGE, 255), "u1"), 0)
    limits = (ColourLimits(0, 0, 0), 0) if is_limited else ()
    boxes = paste_cutouts(image, np.zeros((0, 4), np.float32), [cutout], np.random.default_rng(0), *limits)
    xyxy = boxes.xyxy[boxes.objects].int().numpy()
    assert (xyxy[:, 2:] - xyxy[:, :2] == 20).all() == is_limited
    assert (np.abs(image[xyxy[:, 1], xyxy[:, 0]] - np.array(ORANGE)).max() <= 1) == is_limited
