"""Records that name tiles: their labels, pixels, scale, sampling order and caching."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from yolonsa.constants import IGNORE
from yolonsa.datasets.io.bit_depth import DeepImagePath
from yolonsa.datasets.io.images import read_image, read_image_size
from yolonsa.datasets.io.tiles import Tile, create_tile_path, get_file_path
from yolonsa.datasets.loading import batches, image_cache
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.tiling import Tiling
from yolonsa.datasets.records import Record

HEIGHT, WIDTH, TILE = 168, 272, 64
TILE_BYTES, TILES_PER_IMAGE = 3 * TILE**2, 16  # with the whole image


@pytest.fixture
def records(tmp_path):
    """Dark noise, with one white box of 20 x 20 pixels."""
    rng, records = np.random.default_rng(0), []
    for index in range(6):
        image, box = rng.integers(0, 100, (HEIGHT, WIDTH, 3), np.uint8), np.float32([[58, 20, 78, 40]])
        image[20:40, 58:78] = 255
        cv2.imwrite(path := str(tmp_path / f"{index}.png"), image)
        records.append(Record(path, box / np.float32([WIDTH, HEIGHT] * 2), np.int16([0])))
    return records


def load_epochs(records, cache_bytes, epoch_count=2):
    streams = Tiling(TILE).split_streams({"unlabelled": [Record.create_unlabelled(item.image) for item in records]})
    with closing(ImageCache(cache_bytes / 2**30)) as cache:
        loader = BatchLoader(streams, {"unlabelled": 4}, TILE, (TILE, TILE), cache, worker_count=0)
        step_count = epoch_count * len(streams["unlabelled"]) // 4
        return torch.cat([batch.images for batch in loader.iterate_batches(0, step_count)])


def test_tile_labels_match_tile_pixels(records):
    tiles = Tiling(TILE).split_record(records[0])
    assert Counter(tuple(tile.classes.tolist()) for tile in tiles)[0,] == 1 and len(tiles) == 3  # and two backgrounds
    for tile in Tiling(TILE).split_record(replace(records[0], labelled=False))[:-1]:
        pixels, expected = read_image(tile.image), np.zeros((TILE, TILE), bool)
        for left, top, right, bottom in (tile.boxes * TILE).round().astype(int):
            expected[top:bottom, left:right] = True
        assert ((pixels == 255).all(2) == expected).all()
        assert tile.classes.tolist() == ([] if not expected.any() else [0 if expected.sum() >= 200 else IGNORE])


def test_whole_image_is_kept_for_an_object_that_no_tile_contains(records):
    record = replace(records[0], boxes=np.float32([[0.1, 0.1, 0.9, 0.9]]))
    whole = Tiling(TILE).split_record(record)[-1]
    assert (read_image(whole.image, 136) == read_image(record.image, 136)).all() and whole.boxes is record.boxes


@pytest.mark.parametrize("zoom", [0.5, 1, 2, 8])
def test_source_zoom_scales_objects_in_the_batch(records, zoom):
    record = next(tile for tile in Tiling(TILE, zoom).split_record(records[0], True) if 0 in tile.classes)
    with closing(ImageCache(0)) as cache:
        batch = BatchLoader({}, {}, 136, (136, 136), cache).load_records([record])
    left, top, right, bottom = batch.boxes.xyxy[0, 0].round().int().tolist()
    assert right - left == pytest.approx(10 * zoom, abs=1)
    assert batch.images[0, top + 2 : bottom - 2, left + 2 : right - 2].min() > 200


def test_tile_path_keeps_the_intensity_ranges(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a#tile=1,2,3.png"), np.full((40, 50), 500, np.uint16))
    tile_path = create_tile_path(DeepImagePath.create(path, {"grey": [0, 2500]}), Tile(30, 0, 32))
    assert get_file_path(tile_path) == get_file_path(path) == path and read_image_size(tile_path) == (32, 20)
    assert (read_image(tile_path) == np.full((32, 20, 3), 51)).all()


@pytest.mark.parametrize(("cached_image_count", "max_decode_count"), [(6, 1), (4, 2)])
def test_image_is_decoded_once_or_once_per_epoch(records, monkeypatch, cached_image_count, max_decode_count):
    monkeypatch.setattr(batches, "TILE_SHUFFLE_WINDOW", TILES_PER_IMAGE)
    expected, decode_counts = load_epochs(records, 0), Counter()
    monkeypatch.setattr(image_cache, "read_image", lambda path, **_: decode_counts.update([path]) or read_image(path))
    assert torch.equal(load_epochs(records, cached_image_count * TILES_PER_IMAGE * TILE_BYTES), expected)
    assert len(decode_counts) == len(records) and max(decode_counts.values()) == max_decode_count
    assert len(expected[: len(expected) // 2].unique(dim=0)) == len(records) * TILES_PER_IMAGE


def test_ring_buffer_stays_within_its_capacity(records):
    paths = [tile.image for tile in Tiling(TILE).split_record(Record.create_unlabelled(records[0].image))]
    with closing(ImageCache(3.5 * TILE_BYTES / 2**30)) as cache:
        for index in np.random.default_rng(0).choice([0, 1, 2, 3, 4, -1], 100):
            assert (cache.read(paths[index], TILE, (TILE, TILE)) == read_image(paths[index], TILE)).all()
        assert 0 < cache._file.seek(0, 2) <= 3.5 * TILE_BYTES


def test_damaged_image_is_reported_once_and_its_tiles_are_replaced(records, caplog):
    streams = Tiling(32).split_streams({"unlabelled": [Record.create_unlabelled(item.image) for item in records[:2]]})
    Path(records[0].image).write_bytes(b"damaged")
    with closing(ImageCache(1)) as cache:
        batch = BatchLoader(streams, {"unlabelled": 32}, 32, (32, 32), cache).get_batch(0)
    assert len(batch.images) == 32 and caplog.text.count("Skipped") == 1
