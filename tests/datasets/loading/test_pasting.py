"""Source objects pasted on target images."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from yolonsa.constants import IGNORE
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.pasting import PastingLoader, extract_cutouts
from yolonsa.datasets.records import Record

SIDE, BACKGROUND_LEVEL = 96, 20


@pytest.fixture
def render(tmp_path):
    """A white square on green, in a box with a margin of 4 pixels."""
    pixels = np.full((SIDE, SIDE, 3), (0, 160, 0), np.uint8)
    pixels[28:44, 28:44] = 255
    Image.fromarray(pixels).save(tmp_path / "render.png")
    return Record(str(tmp_path / "render.png"), np.float32([[0.25, 0.25, 0.5, 0.5]]), np.int16([1]))


def test_cutout_is_opaque_on_the_object_only(render):
    (cutout,) = extract_cutouts([render], SIDE)
    expected = np.zeros((24, 24), np.uint8)
    expected[4:20, 4:20] = 255
    assert cutout.class_index == 1 and np.array_equal(cutout.pixels[..., 3], expected)


def test_object_that_holds_another_is_not_cut_out(render):
    boxes = np.float32([[0.25, 0.25, 0.5, 0.5], [0.2, 0.2, 0.65, 0.65]])
    assert [
        cutout.class_index for cutout in extract_cutouts([Record(render.image, boxes, np.int16([1, 0]))], SIDE)
    ] == [1]


@pytest.mark.parametrize(("labelled", "expected_class"), [(True, 0), (False, IGNORE)])
def test_pasted_objects_lie_in_their_boxes_beside_the_background_labels(render, tmp_path, labelled, expected_class):
    Image.new("RGB", (SIDE, SIDE), (BACKGROUND_LEVEL,) * 3).save(tmp_path / "photo.png")
    photo = Record(str(tmp_path / "photo.png"), np.float32([[0, 0, 0.25, 0.25]]), np.int16([0]), labelled)
    with closing(ImageCache(1)) as cache:
        pasting = {"cutouts": extract_cutouts([render], SIDE), "backgrounds": [photo], "paste_probability": 1}
        loader = PastingLoader({"source": [render]}, {"source": 4}, SIDE, (SIDE, SIDE), cache, **pasting)
        batch, repeated, other = (loader.get_batch(step) for step in (0, 0, 1))
    assert torch.equal(batch.images, repeated.images) and not torch.equal(batch.images, other.images)
    for image, xyxy, classes in zip(batch.images, batch.boxes.xyxy, batch.boxes.classes, strict=True):
        assert classes[0] == expected_class and (classes == 1).any()
        for left, top, right, bottom in xyxy[classes == 1].int().tolist():
            assert image[(top + bottom) // 2, (left + right) // 2].min() > 4 * BACKGROUND_LEVEL
            assert max(left, top) >= 24
            image[top:bottom, left:right] = BACKGROUND_LEVEL
        assert (image == BACKGROUND_LEVEL).all()
