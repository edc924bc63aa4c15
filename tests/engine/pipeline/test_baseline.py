"""The initial model as the stage `start`, and the gain that counts from it."""

import json

import pytest
import torch
import yaml

import yolonsa
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.inference import predictor

DESTRUCTIVE = {"lr0": 1.0, "warmup": 0, "ema": 0}


@pytest.fixture
def train(short_run_keys, block_weights, tmp_path, stub_report):
    keys = {key: value for key, value in short_run_keys.items() if key != "imgsz"}
    return lambda **overrides: yolonsa.train(**keys | {"model": block_weights, "project": tmp_path} | overrides)


@pytest.fixture
def rename_classes(block_weights, tmp_path):
    def save_renamed(names):
        detector, imgsz = load_detector(block_weights)
        detector.names = names
        detector.save(tmp_path / "renamed.pt", imgsz)
        return tmp_path / "renamed.pt"

    return save_renamed


def test_start_scores_as_val_does_at_the_trained_imgsz(train, short_run_keys, block_weights):
    result = train()
    expected = yolonsa.val(model=block_weights, data=short_run_keys["data"], device="cpu")
    assert expected.target.ap50 > 80
    stages = json.loads((result.folder / "metrics.json").read_bytes())["stages"]
    assert [(stage["name"], stage["steps"]) for stage in stages] == [("start", 0), ("virtual", 3), ("real", 3)]
    assert result.start.target.ap50 == pytest.approx(expected.target.ap50, abs=1)
    assert result.start.source.ap50 == pytest.approx(expected.source.ap50, abs=1)
    assert load_detector(result.weights)[1] == 64
    assert yaml.safe_load((result.folder / "config.yaml").read_bytes())["defaults"]["imgsz"] == 64


def test_explicit_imgsz_is_used_and_does_not_lower_the_baseline(train):
    result = train(imgsz=320, steps=1, scheme="source")
    assert load_detector(result.weights)[1] == 320
    assert result.stages[-1].target.ap50 < 50 < result.start.target.ap50


def test_loss_is_reported_with_the_better_file(train, block_weights, capsys):
    result = train(**DESTRUCTIVE)
    before, after = (round(stage.target.ap50, 1) for stage in (result.start, result.stages[-1]))
    (gain,) = result.gains
    interval = f"95% interval {gain.interval.low:+.1f} to {gain.interval.high:+.1f}, unreliable with under 20 images"
    expected = f"from {before} (start) to {after}, a loss of {before - after:.1f} ({interval}). {block_weights} scores"
    output = capsys.readouterr().out
    assert expected in output and "gain" not in output
    assert ["start", "0", str(before)] in [line.split()[:3] for line in output.splitlines()]


def test_baseline_is_selected_per_class(train, rename_classes):
    result = train(model=rename_classes(["red", "lorry"]), imgsz=64)
    start, virtual, _ = (stage.target.classes for stage in result.stages)
    assert list(start) == ["RED"] and result.start.target.ap50 > 80
    assert f"on RED went from {start['RED'].ap50:.1f} (start)" in result.notes[-2]
    assert f"on Blé went from {virtual['Blé'].ap50:.1f} (stage virtual, 3 steps)" in result.notes[-1]


def test_class_without_any_baseline_is_named(train, rename_classes):
    result = train(model=rename_classes(["red", "lorry"]), imgsz=64, scheme="oracle")
    assert "no baseline for Blé" in result.notes[-1]


def test_model_that_knows_no_class_has_no_start(train, rename_classes):
    assert train(model=rename_classes(["bus", "lorry"]), imgsz=64, scheme="source").start is None
    assert train(pretrained=False, imgsz=64, scheme="source").start is None


@pytest.mark.parametrize("amp", [False, True])
def test_scoring_obeys_amp(train, monkeypatch, amp):
    requests = []
    monkeypatch.setattr(predictor, "autocast", lambda _, enabled: requests.append(enabled) or torch.no_grad())
    train(amp=amp, scheme="source")
    assert set(requests) == {amp}
