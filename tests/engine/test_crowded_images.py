"""Limits on detections follow the data: three images of 288 objects, and a model that predicts exactly those."""

import cv2
import numpy as np
import pytest
import torch

import yolonsa
from yolonsa.detectors.yolo.detector import YoloDetector
from yolonsa.engine.training.trainer import StageTrainer

HEIGHT, WIDTH, OBJECT_COUNT = 128, 192, 288
XYWH = torch.tensor([[8.0 * column + 4, 8 * row + 4, 6, 6] for row in range(12) for column in range(24)])


@pytest.fixture(autouse=True)
def _predict_every_object(monkeypatch):
    """Make every YOLO predict ten duplicates of each object, whose scores are adjacent in the ranking."""
    scores = torch.linspace(0.99, 0.9, 10 * OBJECT_COUNT)[:, None]
    rows = torch.cat([XYWH.repeat_interleave(10, 0), scores, 0 * scores], 1).T
    monkeypatch.setattr(
        YoloDetector, "candidates", lambda _, outputs: rows.expand(len(outputs.tensors["features0"]), -1, -1)
    )
    monkeypatch.delattr(YoloDetector, "predict_candidates")  # the base class's calls `candidates`


@pytest.fixture
def keys(tmp_path, block_weights):
    rows = np.hstack([np.zeros((OBJECT_COUNT, 1)), XYWH.numpy() / ([WIDTH, HEIGHT] * 2)])
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for name in ("images", "labels"):
            (tmp_path / "photos" / split / name).mkdir(parents=True)
        for index in range(3):
            image = cv2.resize(generator.integers(0, 256, (4, 6, 3), np.uint8), (WIDTH, HEIGHT))
            cv2.imwrite(str(tmp_path / "photos" / split / "images" / f"{index}.png"), image)
    for index in range(3):
        np.savetxt(tmp_path / "photos" / "val" / "labels" / f"{index}.txt", rows, "%g")
    data_file = tmp_path / "photos" / "data.yaml"
    data_file.write_text("names: [red, blé]\ntrain: train/images\nval: val/images\n", "utf-8")
    return {"model": block_weights, "target": data_file, "imgsz": WIDTH, "device": "cpu"}


def test_val_scores_every_object_unless_max_det_is_set(keys):
    assert yolonsa.val(**keys).target.ap50 == 100
    assert yolonsa.val(**keys, max_det=100).target.ap50 == pytest.approx(34.7, abs=0.05)


@pytest.mark.parametrize(("overrides", "box_count"), [({}, 864), ({"max_det": 100}, 300)])
def test_label_writes_every_object(keys, tmp_path, overrides, box_count):
    del keys["target"]
    result = yolonsa.label(**keys | overrides, source=tmp_path / "photos/train/images", project=tmp_path / "runs")
    assert result.counts["red"] == box_count


@pytest.mark.parametrize(("overrides", "label_count", "ap50"), [({}, 288, 100), ({"max_det": 100}, 100, 34.7)])
@pytest.mark.usefixtures("stub_report")
def test_training_pseudo_labels_and_scores_every_object(keys, tmp_path, monkeypatch, overrides, label_count, ap50):
    label_counts, train_step = [], StageTrainer.train_step

    def count_labels_and_step(trainer, batch):
        label_counts.extend(trainer.criterion.prepare_inputs(batch).augmentation_input.boxes.objects.sum(1).tolist())
        train_step(trainer, batch)

    monkeypatch.setattr(StageTrainer, "train_step", count_labels_and_step)
    result = yolonsa.train(**keys | overrides, scheme="shot", steps=1, batch=2, amp=False, project=tmp_path / "runs")
    assert label_counts == [label_count] * 2
    assert [stage.target.ap50 for stage in result.stages] == pytest.approx([ap50] * 2, abs=0.05)
