"""Whole training runs of every detector family, and of the example in docs/detectors.md."""

import csv
import math
import re
from pathlib import Path

import pytest
import torch

import yolonsa
from yolonsa.datasets.demo.dataset import draw_dataset
from yolonsa.datasets.demo.workers import CLASS_NAMES
from yolonsa.detectors import zoo
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.engine.training.trainer import StageTrainer

FAST_MODEL = "faster-rcnn-mobilenet"
MODELS = [pytest.param(name, marks=() if name == FAST_MODEL else pytest.mark.slow) for name in zoo.NAMES]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return draw_dataset(tmp_path_factory.mktemp("data"), source_train=4, source_val=2, target_train=4, target_val=2)


@pytest.fixture
def train(data, tmp_path, monkeypatch, reduced_architectures):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    settings = {"data": data, "project": tmp_path, "pretrained": False, "imgsz": 96, "batch": 4, "steps": 2}
    return lambda model, scheme, **overrides: yolonsa.train(model=model, scheme=scheme, **settings | overrides)


def read_last_losses(result):
    with (result.folder / "results.csv").open() as file:
        *_, row = csv.DictReader(file)
    return {name: float(value) for name, value in row.items() if name.startswith("loss/") and value}


@pytest.mark.parametrize("model", MODELS)
def test_nsa_logs_every_loss_term(model, train):
    losses = read_last_losses(train(model, "nsa", lid=1, insd=0.2))
    assert losses.keys() >= {"loss/box", "loss/hid_box", "loss/external", "loss/internal", "loss/insd"}
    assert all(map(math.isfinite, losses.values()))


@pytest.mark.parametrize("model", MODELS)
def test_ycsvr_updates_every_part_except_the_head(model, train):
    weights = train(model, "ycsvr").folder / "weights"
    before, after = (load_detector(weights / f"{stage}.pt")[0].parts() for stage in ("virtual", "real"))
    for part in before:
        states = (torch.nn.ModuleList(parts[part]).state_dict().values() for parts in (before, after))
        assert all(map(torch.equal, *states, strict=True)) == (part == "head")


def test_documented_example_detector_trains_and_loads(train, monkeypatch):
    monkeypatch.setattr(zoo, "NAMES", dict(zoo.NAMES))
    page = (Path(__file__).parents[2] / "docs/detectors.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    result = train("grid", "nsa", lid=1)
    assert read_last_losses(result)["loss/internal"] > 0
    assert type(load_detector(result.folder / "weights/best.pt")[0]).__name__ == "Grid"


@pytest.mark.parametrize("name", MODELS)
def test_resumed_auto_run_matches_an_uninterrupted_run(name, train, tiny_vit_directory, tmp_path, monkeypatch):
    build_detector(name, CLASS_NAMES, False).save(tmp_path / "initial.pt", 96)
    settings = {
        "pretrained": True,
        "foundation": tiny_vit_directory,
        "foundation_views": 8,
        "shots": 2,
        "save_seconds": 0,
    }
    uninterrupted, step = train(tmp_path / "initial.pt", "auto", **settings), StageTrainer.train_step

    def interrupt_step(trainer, batch):
        if (trainer.stage.name, trainer.step) == ("adapt", 1):
            raise KeyboardInterrupt
        step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageTrainer, "train_step", interrupt_step)
        train(tmp_path / "initial.pt", "auto", name="interrupted", **settings)
    resumed = yolonsa.train(resume=tmp_path / "interrupted")
    # best.pt is the initial model if training lowers the score.
    trained_paths = (result.folder / "weights/adapt.pt" for result in (uninterrupted, resumed))
    initial, expected, actual = (
        load_detector(path)[0].state_dict() for path in (tmp_path / "initial.pt", *trained_paths)
    )
    assert all(map(torch.equal, expected.values(), actual.values(), strict=True))
    assert not all(map(torch.equal, expected.values(), initial.values(), strict=True))
