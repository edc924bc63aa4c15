"""Tiled training and inference through the verbs, on photos whose blocks are invisible at `imgsz`."""

import logging
from collections import Counter

import cv2
import numpy as np
import pytest
import yaml

import yolonsa
from yolonsa.config import parse_train_config
from yolonsa.datasets.io.tiles import get_file_path
from yolonsa.datasets.loading import image_cache
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.labellers.protocol import PseudoLabels
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.engine.pipeline.stage_keys import compute_stage_keys
from yolonsa.errors import YolonsaError
from yolonsa.schemes import load_scheme

HEIGHT, WIDTH, BLOCK_SIDE, BLOCK_COUNT = 110, 1280, 18, 24
COLOURS = [(30, 30, 230), (230, 30, 30)]  # BGR of red and blé


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory, block_dataset):
    """A directory with data.yaml, which has the block renders as source and wide photos as target."""
    directory, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    for split in ("train", "val"):
        for subdirectory in ("images", "labels"):
            (directory / split / subdirectory).mkdir(parents=True)
        for index in range(2):
            image, rows = cv2.resize(rng.integers(80, 170, (6, 60, 3), np.uint8), (WIDTH, HEIGHT)), []
            for block_index in range(BLOCK_COUNT):
                left, top = 52 * block_index + rng.integers(24), rng.integers(HEIGHT - BLOCK_SIDE)
                image[top : top + BLOCK_SIDE, left : left + BLOCK_SIDE] = COLOURS[block_index % 2]
                box = np.array([left + BLOCK_SIDE / 2, top + BLOCK_SIDE / 2, BLOCK_SIDE, BLOCK_SIDE])
                rows.append([1 - block_index % 2, *box / ([WIDTH, HEIGHT] * 2)])
            cv2.imwrite(str(directory / split / "images" / f"{index}.png"), image)
            np.savetxt(directory / split / "labels" / f"{index}.txt", rows, "%g")
    splits = {"train": "train/images", "val": "val/images"}
    source, target = {"path": str(block_dataset / "renders"), **splits}, {"path": str(directory), **splits}
    (directory / "data.yaml").write_text(yaml.safe_dump({"names": ["blé", "red"], "source": source, "target": target}))
    return directory


@pytest.fixture(scope="module")
def tiled_weights(tmp_path_factory, block_weights):
    detector, imgsz = load_detector(block_weights)
    detector.tile, path = 64, tmp_path_factory.mktemp("tiled") / "best.pt"
    detector.save(path, imgsz)
    return path


@pytest.fixture
def train_keys(short_run_keys, large_dataset, block_weights, tmp_path):
    return short_run_keys | {"data": large_dataset / "data.yaml", "model": block_weights, "project": tmp_path}


def load_inputs(keys):
    config = parse_train_config(keys)
    return RunInputs.load(config, load_scheme(config))


def test_val_finds_small_objects_only_with_tiles(large_dataset, block_weights, tiled_weights):
    data = large_dataset / "data.yaml"
    untiled, tiled = (yolonsa.val(model=block_weights, data=data, tile=tile) for tile in ("auto", 64))
    assert untiled.target.ap50 < 5 and tiled.target.ap50 > 85
    stored = yolonsa.val(model=tiled_weights, data=data)
    assert (stored.target, stored.source) == (tiled.target, untiled.source)
    assert yolonsa.val(model=tiled_weights, data=data, tile=False).target == untiled.target


def test_export_stores_the_tile_and_scores_as_the_weights(large_dataset, tiled_weights):
    result = yolonsa.export(model=tiled_weights, data=large_dataset / "data.yaml")
    assert result.canvas == (64, 64)
    score = yolonsa.val(model=result.path, data=large_dataset / "data.yaml").target
    assert score.ap50 > 85 and score.ap50 == pytest.approx(result.scores["pytorch"].ap50, abs=0.5)


def test_predict_and_label_follow_the_weights(large_dataset, tiled_weights, tmp_path):
    keys = {"model": tiled_weights, "source": large_dataset / "val/images", "project": tmp_path, "conf": 0.5}
    result = yolonsa.predict(**keys, save=False)
    assert sum(result.counts.values()) == pytest.approx(2 * BLOCK_COUNT, abs=8)
    assert not list(result.folder.glob("*.jpg"))
    assert yolonsa.label(**keys).counts == result.counts
    assert [len(prediction.boxes) for prediction in yolonsa.predict(**keys, save=False, max_det=5)] == [5, 5]


def test_label_merges_the_tiles_of_another_labeller(large_dataset, tiled_weights, block_weights, tmp_path):
    keys = {"model": tiled_weights, "source": large_dataset / "val/images", "project": tmp_path, "conf": 0.5}
    counts = yolonsa.label(**keys, labeller=block_weights).counts
    assert counts == pytest.approx(yolonsa.label(**keys).counts, abs=2) and min(counts.values()) > BLOCK_COUNT / 2


def test_pick_ranks_tiled_photos(large_dataset, tiled_weights, tmp_path):
    (large_dataset / "train/images").copy(tmp_path / "photos")
    result = yolonsa.label(model=tiled_weights, source=tmp_path / "photos", project=tmp_path / "runs", pick=1)
    assert len(result.picked) == 1 and result.images == 2


@pytest.mark.parametrize(("shots", "origin"), [(None, "from labels"), (0, "from the initial model's detections")])
def test_auto_selects_native_tiles_with_and_without_labels(train_keys, shots, origin):
    inputs = load_inputs(train_keys | {"scheme": "auto", "shots": shots})
    assert inputs.tiling.tile == 64 and origin in inputs.tiling.description
    assert inputs.tiling.source_zoom == 1  # the renders' blocks are already 13 to 23 pixels at imgsz


def test_check_advises_tiles_instead_of_a_larger_imgsz(large_dataset, block_dataset, tmp_path):
    large, ordinary = (
        " ".join(yolonsa.check(data=directory / "data.yaml", imgsz=64, project=tmp_path).advice)
        for directory in (large_dataset, block_dataset)
    )
    assert "It selects tile=64" in large and "Train at imgsz" not in large and "camera" not in large
    assert "tile" not in ordinary.replace(str(block_dataset), "")


def test_auto_is_off_for_ordinary_images_and_changes_no_stage_key(short_run_keys, train_keys):
    inputs = load_inputs(short_run_keys)
    assert inputs.tiling.tile is None and inputs.splits.streams == inputs.untiled_splits.streams
    assert compute_stage_keys(inputs) == compute_stage_keys(load_inputs(short_run_keys | {"tile": False}))
    keys = [compute_stage_keys(load_inputs(train_keys | {"tile": tile}))[0] for tile in (False, 64, 96)]
    assert len(set(keys)) == 3


def test_train_prints_and_stores_the_tile_and_resumes_exactly(
    train_keys, stub_report, interrupt_training, hash_weights, caplog, monkeypatch
):
    decode_counts, read_image = Counter(), image_cache.read_image
    monkeypatch.setattr(
        image_cache,
        "read_image",
        lambda path, *size, **keys: decode_counts.update([path]) or read_image(path, *size, **keys),
    )
    with caplog.at_level(logging.INFO, "yolonsa"):
        result = yolonsa.train(**train_keys)
    assert "tile=64" in caplog.text and load_detector(result.weights)[0].tile == 64
    photos = (result.folder / "images/labelled.txt").read_text().splitlines()
    assert [decode_counts[photo] for photo in photos] == [1, 1] and photos == list(map(get_file_path, photos))
    assert result.stages[0].target.ap50 > 85
    assert yolonsa.val(model=result.weights, data=train_keys["data"]).target.ap50 == pytest.approx(
        result.stages[-1].target.ap50, abs=1
    )
    interrupt_training(train_keys | {"name": "resumed", "save_seconds": 0})
    resumed = yolonsa.train(resume=result.folder.with_name("resumed"), cache_gb=0)
    assert hash_weights(resumed.weights) == hash_weights(result.weights)


@pytest.mark.parametrize("scheme", ["auto", "nsa"])
def test_labellers_and_teacher_label_tiles(train_keys, stub_report, tiny_vit_directory, scheme, monkeypatch):
    labels, to_records = [], PseudoLabels.to_records
    monkeypatch.setattr(PseudoLabels, "to_records", lambda self: labels.append(self) or to_records(self))
    keys = {"scheme": scheme, "shots": 0, "foundation": tiny_vit_directory, "foundation_views": 8, "steps": 2}
    result = yolonsa.train(**train_keys | keys)
    assert result.stages[-1].target.ap50 > 50
    if scheme == "auto":
        assert all("#tile=" in image for image in labels[-1].images)
        assert (labels[-1].scores > 0.25).sum() >= BLOCK_COUNT


@pytest.mark.parametrize("tile", [True, 8, -640, "large", 1.5])
def test_invalid_tile_is_refused(tile):
    with pytest.raises(YolonsaError, match="expected auto, False, or a size of at least 64"):
        parse_train_config({"tile": tile})
