"""Each detector overfits a tiny synthetic dataset, and its export scores the same as PyTorch."""

import cv2
import numpy as np
import pytest
import torch

from yolonsa.boxes import Boxes
from yolonsa.config import ExportConfig
from yolonsa.datasets.records import Record
from yolonsa.detectors.loading import build_detector
from yolonsa.engine.acceleration.devices import autocast, select_device
from yolonsa.engine.export import export
from yolonsa.engine.inference.predictor import evaluate_detector

NAMES = ["red", "blue"]
SIDE, IMAGE_COUNT = 96, 4
MAX_STEPS = 1500


def write_dataset(directory, shapes):
    """Write a YOLO dataset of noise images with three rectangles each, and return its records."""
    random, records = np.random.default_rng(0), []
    (directory / "images").mkdir()
    (directory / "labels").mkdir()
    for index in range(IMAGE_COUNT):
        image = random.integers(90, 140, (SIDE, SIDE, 3), np.uint8)
        sizes = random.permutation(shapes)
        corners = random.integers(0, (32, SIDE) - sizes) + np.array([(0, 0), (32, 0), (64, 0)])
        classes = (np.arange(3, dtype=np.int16) + index) % 2
        for (x, y), (w, h), label in zip(corners, sizes, classes, strict=True):
            image[y : y + h, x : x + w] = [(30, 30, 230), (230, 30, 30)][label]
        path = str(directory / "images" / f"{index}.png")
        cv2.imwrite(path, image)
        corners, sizes = corners / SIDE, sizes / SIDE
        np.savetxt(directory / "labels" / f"{index}.txt", np.c_[classes, corners + sizes / 2, sizes], "%g")
        records.append(Record(path, np.c_[corners, corners + sizes].astype(np.float32), classes))
    (directory / "data.yaml").write_text(f"val: images\nnames: {NAMES}\n")
    return records


def overfit_detector(detector, records, device):
    images = torch.tensor(np.stack([cv2.imread(record.image, cv2.IMREAD_COLOR_RGB) for record in records]))
    images = images.to(device).permute(0, 3, 1, 2) / 255
    xyxy = torch.tensor(np.stack([record.boxes for record in records])) * SIDE
    classes = torch.tensor(np.stack([record.classes for record in records])).long()
    targets = Boxes(xyxy, classes, torch.ones(classes.shape)).to(device)
    detector.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(detector.parameters(), detector.lr0, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    for step in range(1, MAX_STEPS + 1):
        optimizer.zero_grad()
        with autocast(device):
            loss = sum(detector.losses(detector(images), targets).values())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), 10)
        optimizer.step()
        scheduler.step()
        if step % 50 == 0 and evaluate_detector(detector, records, SIDE).score.ap50 > 90:
            break


@pytest.mark.slow
def test_detector_overfits_four_images_and_its_export_scores_the_same(model, tmp_path, request):
    device = select_device(None)
    if device.type == "cpu":
        request.getfixturevalue("reduced_architectures")
    torch.manual_seed(0)
    detector = build_detector(model, NAMES, False)
    records = write_dataset(tmp_path, [(12, 14), (22, 20), (28, 60)])
    overfit_detector(detector, records, device)
    detector.save(tmp_path / "best.pt", SIDE)
    scores = export(ExportConfig(model=tmp_path / "best.pt", data=tmp_path / "data.yaml")).scores
    assert scores["pytorch"].ap50 > 80
    assert scores["export"].ap50 == pytest.approx(scores["pytorch"].ap50, abs=0.5)
