"""Runs and `check` on a source with a transparent background."""

import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
import torch

import yolonsa
from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.compositing import Compositor
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.pipeline.stage_keys import compute_stage_keys
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.schemes import load_scheme


@pytest.fixture
def data_file(block_dataset, tmp_path):
    """A copy of the block dataset whose renders are transparent and black but for their blocks."""
    directory = shutil.copytree(block_dataset, tmp_path / "blocks")
    for path in directory.glob("renders/*/images/*.png"):
        pixels = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2BGRA)
        cv2.imwrite(str(path), pixels * (pixels[..., 1:2] == 30))
    return directory / "data.yaml"


def load_inputs(keys):
    config = parse_train_config(keys)
    return RunInputs.load(config, load_scheme(config))


def test_first_stage_composites_on_training_photos_and_its_key_covers_them(short_run_keys, data_file):
    inputs = load_inputs(keys := short_run_keys | {"data": str(data_file)})
    with closing(ImageCache(0)) as cache:
        loader = RunContext(inputs, torch.device("cpu"), DistributedContext(), cache).build_loader(inputs.stages[0], 0)
        assert list(inputs.stages[0].streams) == ["source"] and loader.get_batch(0).boxes.ignored.any()
    expected = set(map(str, data_file.parent.glob("photos/train/images/*")))
    assert {record.image for record in loader.compositor.photos} == expected
    old_key = compute_stage_keys(inputs)[0]
    (data_file.parent / "photos/train/images/0.png").unlink()
    assert compute_stage_keys(load_inputs(keys))[0] != old_key


def test_check_measures_visible_pixels_and_does_not_blame_the_lighting(data_file, tmp_path):
    result = yolonsa.check(data=data_file, project=tmp_path / "runs")
    source = result.domains["source"]
    assert source.means[1:] == pytest.approx(np.array([130, 30, 130]), abs=15)
    assert any("100% of a sample of images have a transparent background" in note for note in source.notes)
    assert not any("lighting" in line or "white balance" in line for line in result.advice)


def test_auto_composites_in_each_stage(short_run_keys, data_file, tiny_vit_directory, stub_report, monkeypatch):
    composite, photo_kinds = Compositor.composite, set()

    def record_photo_kinds(compositor, *arguments):
        photo_kinds.add(frozenset((photo.labelled, photo.scores is not None) for photo in compositor.photos))
        return composite(compositor, *arguments)

    monkeypatch.setattr(Compositor, "composite", record_photo_kinds)
    keys = {"data": data_file, "scheme": "auto", "foundation": tiny_vit_directory, "foundation_views": 8, "shots": 2}
    yolonsa.train(**short_run_keys | keys | {"steps": 1, "batch": 6, "project": data_file.parent.parent / "runs"})
    labelled, unlabelled, pseudo_labelled = (True, False), (False, False), (False, True)
    assert photo_kinds == {frozenset({labelled, unlabelled}), frozenset({labelled, pseudo_labelled})}
