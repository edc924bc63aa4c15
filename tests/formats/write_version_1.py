"""Write the version_1 fixtures with the release that defined that format.

    git worktree add /tmp/release 8cddd75
    pip install --target /tmp/release-site --no-deps /tmp/release ultralytics==8.4.190
    PYTHONPATH=/tmp/release-site python tests/formats/write_version_1.py

The files are committed and never regenerated. A new format gets new fixtures and a new script.
"""

import json
import os
import shutil
import signal
import tarfile
from compression import zstd
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

import yolonsa
from yolonsa.detectors import zoo
from yolonsa.engine.trainer import StageTrainer

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
# Run fingerprints cover the absolute path and modification time of each image, so both are fixed.
ROOT = Path("/tmp/yolonsa-format-1")
IMAGE_MTIME = 1_700_000_000
ARCHITECTURE = {
    "nc": 2,
    "reg_max": 4,
    "backbone": [[-1, 1, "Conv", [8, 3, stride]] for stride in (2, 2, 2, 1)],
    "head": [[-1, 1, "Conv", [8, 3, 2]], [[4], 1, "Detect", ["nc"]]],
}
COMMON_KEYS = {"data": "dataset/data.yaml", "imgsz": 64, "batch": 4, "amp": False, "project": "."}
WEIGHTS = "finished_run/weights/best.pt"


def write_dataset():
    generator = np.random.default_rng(0)
    for domain, background in (("source", 120), ("target", 150)):
        for split, image_count in (("train", 4), ("val", 2)):
            directory = Path("dataset", domain, split)
            (directory / "images").mkdir(parents=True)
            (directory / "labels").mkdir()
            for index in range(image_count):
                image, rows = np.full((64, 64, 3), background, np.uint8), []
                for class_index, colour in enumerate([(230, 30, 30), (30, 30, 230)]):
                    left, top = 32 * class_index + generator.integers(10), generator.integers(42)
                    image[top : top + 22, left : left + 22] = colour
                    rows.append([class_index, (left + 11) / 64, (top + 11) / 64, 22 / 64, 22 / 64])
                Image.fromarray(image).save(path := directory / "images" / f"{index}.png")
                os.utime(path, (IMAGE_MTIME, IMAGE_MTIME))
                np.savetxt(directory / "labels" / f"{index}.txt", rows, "%g")
    domains = {name: {"path": name, "train": "train/images", "val": "val/images"} for name in ("source", "target")}
    Path("dataset/data.yaml").write_text(yaml.safe_dump({"names": ["red", "blé"], **domains}))


def write_interrupted_run():
    """Send SIGINT during step 3 of the last stage, which has a teacher and pseudo-labels."""
    train_step = StageTrainer.train_step

    def interrupt_step(trainer, batch):
        if trainer.stage.name == "s3" and trainer.step == 2:
            signal.raise_signal(signal.SIGINT)
        return train_step(trainer, batch)

    StageTrainer.train_step = interrupt_step
    with suppress(KeyboardInterrupt):
        yolonsa.train(**COMMON_KEYS, model=WEIGHTS, scheme="nsa", steps=6, name="interrupted_run")
    StageTrainer.train_step = train_step


def write_fcos_weights():
    """Save the full architecture. Its filters repeat one random sequence, so the file compresses to a few KiB."""
    torch.manual_seed(0)
    detector, sequence = zoo.build("fcos-vgg16", ["red", "blé"], False), torch.randn(1021) * 0.025
    for parameter in detector.parameters():
        if parameter.ndim == 4:
            parameter.data = sequence[torch.arange(parameter.numel()) % len(sequence)].view(parameter.shape)
    detector.save(Path("fcos.pt"), 64)


def record_predictions(weights):
    source = "dataset/target/val/images/0.png"
    (prediction,) = yolonsa.predict(model=weights, source=source, conf=0.001, max_det=4, project=ROOT / "scratch")
    return {"names": prediction.names, "boxes": prediction.boxes, "scores": prediction.scores}


ROOT.mkdir()
with chdir(ROOT):
    write_dataset()
    Path("tiny.yaml").write_text(yaml.safe_dump(ARCHITECTURE))
    pretraining = {"virtual.steps": 400, "virtual.lr0": 0.02, "real.steps": 4}
    yolonsa.train(**COMMON_KEYS, **pretraining, model="tiny.yaml", scheme="ycsvr", name="finished_run")
    write_interrupted_run()
    yolonsa.compare(**COMMON_KEYS, model=WEIGHTS, scheme="source", steps=2, lr0="0.001,0.002", name="sweep")
    write_fcos_weights()
    predictions = {weights: record_predictions(weights) for weights in (WEIGHTS, "fcos.pt")}
    Path("predictions.json").write_text(json.dumps(predictions))
    (OUTPUT_DIRECTORY / "version_1_fcos.pt.zst").write_bytes(zstd.compress(Path("fcos.pt").read_bytes(), 9))
    with tarfile.open(OUTPUT_DIRECTORY / "version_1.tar.xz", "w:xz") as archive:
        for name in ("dataset", "tiny.yaml", "finished_run", "interrupted_run", "sweep", "predictions.json"):
            archive.add(name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
shutil.rmtree(ROOT)
