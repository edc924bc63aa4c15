"""`AdaptationTrainer`, used as an Ultralytics script uses it."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import events
from ultralytics.utils.metrics import DetMetrics

import yolonsa
from yolonsa import AdaptationTrainer, YolonsaError
from yolonsa.engine import train
from yolonsa.evaluation.scorer import Evaluation


@pytest.fixture
def keys(block_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "write_run_page", lambda output_directory: (output_directory / "report.html").touch())
    return {
        "data": block_dataset / "data.yaml",
        "scheme": "ycsvr",
        "device": "cpu",
        "batch": 4,
        "steps": 2,
        "amp": False,
    }


def have_equal_weights(model, path):
    actual, expected = model.model.state_dict(), YOLO(path).model.state_dict()
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in actual)


def test_weights_equal_those_of_train_twice_in_a_row(keys, block_weights):
    model, expected_path = YOLO(block_weights), block_weights
    for seed in (0, 1):
        expected_path = yolonsa.train(**keys, model=expected_path, seed=seed).weights
        model.train(trainer=AdaptationTrainer, **keys, seed=seed, workers=2, plots=False, verbose=False, mixup=0.0)
        assert isinstance(model.trainer, DetectionTrainer)
        assert have_equal_weights(model, expected_path) and not have_equal_weights(model, block_weights)


def test_weights_equal_those_of_train_from_an_architecture(keys, tiny_model):
    keys |= {"imgsz": 64, "stages": {"real": {"steps": 3}}, "shots": 4}
    model = YOLO(tiny_model)
    model.train(trainer=AdaptationTrainer, **keys, tensorboard=True)
    assert any((model.trainer.save_dir / "tensorboard/real").iterdir())
    assert have_equal_weights(model, yolonsa.train(**keys, model=tiny_model).weights)


def test_max_det_limits_the_scored_detections(keys, block_weights):
    model = YOLO(block_weights)
    model.train(trainer=AdaptationTrainer, **keys, max_det=1)
    evaluation = Evaluation.load(model.trainer.save_dir / "evaluations" / "real.npz")
    assert max(len(image.scores) for image in evaluation.detections) == 1


def test_only_keywords_of_the_call_are_explicit_keys(block_weights, block_dataset, monkeypatch, tmp_path):
    configs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "train", lambda config, **_: configs.append(config.dump_explicit_values()) or 1 / 0)
    for explicit_keys in ({"target": str(block_dataset)}, {"imgsz": 64}):  # 64 is also the checkpoint's imgsz
        with pytest.raises(ZeroDivisionError):
            YOLO(block_weights).train(trainer=AdaptationTrainer, **explicit_keys)
        assert configs.pop() == explicit_keys | {"model": str(block_weights)}


def test_callbacks_fire_with_their_attributes(keys, block_weights, block_dataset):
    model, calls, epochs, checkpoints = YOLO(block_weights), [], [], []
    image = block_dataset / "photos/val/images/0.png"
    initial_scores = model.predict(image, conf=0.01)[0].boxes.conf
    for event in model.callbacks:
        model.add_callback(event, lambda _, event=event: calls.append(event.removeprefix("on_")))
    model.add_callback("on_model_save", lambda trainer: checkpoints.append((trainer.last.name, trainer.best.exists())))

    def record_epoch(trainer):
        assert trainer.save_dir.is_dir() and trainer.args.imgsz == 64 and trainer.lr["lr/pg0"] > 0
        assert trainer.label_loss_items(trainer.tloss)["train/cls_loss"] > 0 and "box_loss" in trainer.loss_names
        epochs.append((trainer.epoch, trainer.epochs, trainer.metrics["metrics/mAP50-95(B)"]))

    model.add_callback("on_fit_epoch_end", record_epoch)
    del keys["steps"]
    metrics = model.train(trainer=AdaptationTrainer, **keys | {"batch": 9, "epochs": 2})

    epoch = ["train_epoch_start", "train_batch_start", "train_batch_end", "train_epoch_end"]
    stage = [*epoch, "fit_epoch_end", *epoch, "model_save", "fit_epoch_end"]
    assert calls == [
        "pretrain_routine_start",
        "pretrain_routine_end",
        "train_start",
        *stage * 2,
        "train_end",
        "teardown",
    ]
    analytics = events.callbacks["on_train_end"]  # added by the first predict
    assert analytics in model.callbacks["on_train_end"] and analytics not in model.trainer.callbacks["on_train_end"]
    result = model.trainer.result
    start, virtual, real = (pytest.approx(stage.target.ap50_95 / 100) for stage in result.stages)
    assert epochs == [(0, 4, start), (1, 4, virtual), (2, 4, virtual), (3, 4, real)]
    assert checkpoints == [("virtual.pt", True), ("real.pt", True)] and model.trainer.best == result.weights
    assert metrics.box.map == real == metrics.results_dict["metrics/mAP50-95(B)"] == metrics.box.maps.mean()
    assert metrics.box.map50 == pytest.approx(result.stages[-1].target.ap50 / 100)
    assert metrics.results_dict.keys() == DetMetrics().results_dict.keys()
    assert 0 < metrics.box.mp <= 1 and 0 < metrics.box.mr <= 1
    scores = model.predict(image, conf=0.01)[0].boxes.conf
    assert torch.equal(scores, YOLO(result.weights).predict(image, conf=0.01)[0].boxes.conf)
    assert not torch.equal(scores, initial_scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mixup": 0.1}, "mixup=0.1 is not supported"),
        ({"nbs": 64}, "nbs=64 is not supported"),
        ({"shot": 3}, "Did you mean 'shots'"),
        ({"exist_ok": True, "project": ".", "name": "earlier"}, "would overwrite earlier"),
    ],
)
def test_unsupported_keys_are_refused(keys, block_weights, tmp_path, arguments, message):
    (tmp_path / "earlier").mkdir()
    with pytest.raises(YolonsaError, match=message):
        YOLO(block_weights).train(trainer=AdaptationTrainer, **keys, **arguments)
    assert [path.name for path in tmp_path.rglob("*")] == ["earlier"]


def test_weights_that_are_only_in_memory_are_refused_until_saved(keys, block_weights, tiny_model):
    Path("three.yaml").write_text(yaml.safe_dump(yaml.safe_load(tiny_model.read_text()) | {"nc": 3}))
    edited, loaded = YOLO(block_weights), YOLO("three.yaml").load(block_weights)
    next(edited.model.parameters()).data += 1
    for model in (edited, loaded):
        with pytest.raises(YolonsaError, match="weights in memory differ"):
            model.train(trainer=AdaptationTrainer, **keys)
    loaded.save("initial.pt")
    model = YOLO("initial.pt")
    model.train(trainer=AdaptationTrainer, **keys, imgsz=64)
    assert have_equal_weights(model, yolonsa.train(**keys, model="initial.pt", imgsz=64).weights)


def test_early_stop_is_refused_and_the_run_resumes(keys, block_weights):
    model = YOLO(block_weights)
    model.add_callback("on_model_save", lambda trainer: setattr(trainer, "stop", True))
    with pytest.raises(YolonsaError, match=r"set trainer\.stop"):
        model.train(trainer=AdaptationTrainer, **keys)
    model.reset_callbacks()
    model.train(trainer=AdaptationTrainer, resume="runs/train")
    assert have_equal_weights(model, yolonsa.train(**keys, model=block_weights).weights)


def test_project_inside_the_dataset_is_refused_before_any_write(keys, block_weights, block_dataset):
    expected = set(block_dataset.rglob("*"))
    with pytest.raises(YolonsaError, match="among the images"):
        YOLO(block_weights).train(trainer=AdaptationTrainer, **keys, project=block_dataset / "photos/train/images")
    assert set(block_dataset.rglob("*")) == expected


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_process_state_is_preserved(keys, block_weights, is_deterministic, request):
    def get_state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        modes = torch.get_deterministic_debug_mode(), torch.backends.cudnn.deterministic
        return generators, modes, torch.get_num_threads(), dict(os.environ)

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(is_deterministic)
    model = YOLO(block_weights)
    expected = get_state()
    model.train(trainer=AdaptationTrainer, **keys)
    assert get_state() == expected


SCRIPT = """
from ultralytics import YOLO
model = YOLO(sys.argv[1])
import yolonsa
from yolonsa.engine import train
train.write_run_page = lambda output_directory: None
model.train(trainer=yolonsa.AdaptationTrainer, data="dataset/sim.yaml", scheme="source", steps=1, batch=2, device="cpu")
prefixes = ("ultralytics.utils.callbacks.", "ultralytics.utils.events")
print("modules:", [name for name in sys.modules if name.startswith(prefixes)])
"""


def test_no_upload_or_dataset_write_when_ultralytics_is_imported_first(
    block_weights, block_dataset, network_blocker_code, tmp_path
):
    dataset = shutil.copytree(block_dataset / "renders", tmp_path / "dataset")
    content = {"train": "train/images", "val": "val/images", "test": "absent", "names": ["blé", "red"]}
    (dataset / "sim.yaml").write_text(yaml.safe_dump(content | {"download": "open('dataset/executed', 'w')"}))
    expected = {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("YOLO_", "PYTEST_"))}
    environment["YOLO_CONFIG_DIR"] = str(tmp_path)
    command = [sys.executable, "-c", network_blocker_code + SCRIPT, block_weights]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "tried the network" not in process.stdout
    assert "modules: ['ultralytics.utils.callbacks.base']" in process.stdout
    assert {path: path.stat().st_mtime_ns for path in dataset.rglob("*")} == expected
