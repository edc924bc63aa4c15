"""`auto` against its controls, on drawn scenes under haze."""

import cv2
import numpy as np
import pytest
import yaml

import yolonsa
from yolonsa.detectors.loading import build_detector

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stub_report")]
SIDE = 64
COLOURS = {"red": (230, 30, 30), "blé": (30, 30, 230)}


def write_scenes(directory, count, transmission, generator):
    """Write scenes with a block of each colour, mixed with white haze."""
    directory.mkdir(parents=True)
    for index in range(count):
        image, rows = cv2.resize(generator.integers(80, 170, (4, 4, 3), np.uint8), (SIDE, SIDE)), []
        for class_index, (half, colour) in enumerate(zip(generator.permutation(2), COLOURS.values(), strict=True)):
            width, height = generator.integers(13, 23, 2)
            left, top = half * SIDE // 2 + generator.integers(SIDE // 2 - width), generator.integers(SIDE - height)
            image[top : top + height, left : left + width] = colour
            box = np.array([left + width / 2, top + height / 2, width, height]) / SIDE
            rows.append(f"{class_index} {' '.join(map(str, box))}\n")
        hazy = transmission * image + (1 - transmission) * 235
        cv2.imwrite(str(directory / f"{index}.png"), hazy.round().astype(np.uint8)[..., ::-1])
        (directory / f"{index}.txt").write_text("".join(rows))


@pytest.fixture
def create_keys(tmp_path):
    def create(transmission):
        generator, splits = np.random.default_rng(0), {"train": "train", "val": "val"}
        for domain, value in (("source", 1), ("target", transmission)):
            for split in splits:
                write_scenes(tmp_path / "data" / domain / split, 48, value, generator)
        content = {"names": list(COLOURS)} | {domain: {"path": domain} | splits for domain in ("source", "target")}
        (tmp_path / "data/data.yaml").write_text(yaml.safe_dump(content))
        keys = {"data": tmp_path / "data/data.yaml", "imgsz": SIDE, "batch": 8, "shots": 0, "device": "cpu"}
        return keys | {"amp": False, "project": tmp_path / "runs"}

    return create


def test_auto_beats_source_with_equal_steps_under_a_shift(create_keys, tiny_model, tiny_vit_directory):
    keys = create_keys(transmission=0.25) | {"model": tiny_model, "optimizer": "Muon", "lr0": 0.01}
    auto = yolonsa.train(**keys, steps=100, foundation=tiny_vit_directory, foundation_views=128)
    (source,) = yolonsa.train(**keys, scheme="source", steps=sum(stage.steps for stage in auto.stages)).stages
    assert source.source.ap50 > 80
    assert auto.stages[-1].target.ap50 > source.target.ap50 + 20


def test_auto_does_not_fall_below_a_start_that_knows_the_classes(
    create_keys, block_weights, tiny_vit_directory, tmp_path
):
    build_detector(str(block_weights), [*COLOURS, "bus"], pretrained=True).eval().save(tmp_path / "general.pt", SIDE)
    keys = create_keys(transmission=0.8) | {"foundation": tiny_vit_directory, "foundation_views": 128}
    result = yolonsa.train(**keys, model=tmp_path / "general.pt", steps=100)
    assert result.start.target.ap50 > 50
    assert result.stages[-1].target.ap50 >= result.start.target.ap50 - 1
    assert result.stages[-1].target.ap50_95 > result.start.target.ap50_95
