"""The choice of `tile=auto`, and of the source's zoom, from image and object sizes."""

import cv2
import numpy as np
import pytest

from yolonsa.datasets.records import Record
from yolonsa.engine.inference.tile_selection import select_tiling


@pytest.fixture
def create_records(tmp_path):
    """A function that returns the record of an image `width` pixels wide, with objects of `pixels`, or no labels."""

    def create(width, pixels=None):
        cv2.imwrite(path := str(tmp_path / f"{width}.png"), np.zeros((300, width), np.uint8))
        if pixels is None:
            return [Record.create_unlabelled(path)]
        return [Record(path, np.float32([[0, 0, pixels / width, pixels / 300]] * 8), np.zeros(8, np.int16))]

    return create


@pytest.mark.parametrize(
    ("source", "target", "tile", "source_zoom"),
    [
        ((640, 8), (640, 8), None, 1),  # tiles would add no resolution
        ((640, 40), (4000, 250), None, 1),
        ((640, 40), (6400, 40), 640, 1),
        ((640, 30), (6400, 110), 2560, 1),  # no more tiles than the objects need
        ((1920, 40), (6400, 40), 640, 3),  # both at native resolution
        ((1920, 120), (6400, 40), 640, 1),  # close-up renders stay whole
        ((1280, 8), (6400, 40), 640, 10),  # the same view at a lower resolution is enlarged
        ((320, 40), (6400, 40), 640, 0.5),  # small renders are not enlarged to imgsz
        ((1920, 15), (3840, None), 640, 6),
        ((640, 40), (4000, None), None, 1),
        ((640, 40), (6400, None), 640, 1),
        ((3200, 30), None, 640, 5),
    ],
)
def test_auto_follows_image_and_object_sizes(create_records, source, target, tile, source_zoom):
    tiling = select_tiling("auto", 640, create_records(*source), create_records(*target) if target else [])
    assert (tiling.tile, tiling.source_zoom) == (tile, source_zoom)
    assert (f"tile={tile or False}" in tiling.description) == (target != (640, 8))


def test_explicit_and_stored_tiles_override_the_estimate(create_records):
    source, target = create_records(640, 40), create_records(4000)
    assert select_tiling(800, 640, source, target).tile == 800
    assert select_tiling("auto", 640, source, target, stored_tile=1280).tile == 1280
    assert select_tiling(False, 640, source, create_records(6400, 20), stored_tile=1280).tile is None
