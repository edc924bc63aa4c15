"""End-to-end runs without faults."""

import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolonsa
from yolonsa import YolonsaError, cli
from yolonsa.config import PARTS, TrainConfig
from yolonsa.engine.pipeline.manifest import Manifest
from yolonsa.engine.pipeline.results import TrainResult

ULTRALYTICS_LOAD_SCRIPT = """
import sys
sys.modules["yolonsa"] = None
from ultralytics import YOLO
for path in sys.argv[2:]:
    print(YOLO(path).predict(sys.argv[1], verbose=False)[0].names[6])
"""


@pytest.fixture
def train(short_run_keys, tmp_path, stub_report):
    return lambda **keys: yolonsa.train(**short_run_keys | {"project": tmp_path / "runs"} | keys)


@pytest.fixture
def dataset_copy(block_dataset, tmp_path):
    return shutil.copytree(block_dataset, tmp_path / "blocks")


def test_cli_trains_ycsvr_on_vwppe_layout(block_dataset, tiny_model, tmp_path, monkeypatch, capsys):
    root = tmp_path / "vw-ppe"
    for list_file, source, directory, prefix in [
        ("virtual_dataset/train.virtual.txt", "renders/train", "dataset_1088x612/29_03/000", "/"),
        ("virtual_dataset/valid.virtual.txt", "renders/val", "dataset_1088x612/29_03/001", "C:/"),
        ("real_dataset/train.real.txt", "photos/train", "train", "/real_dataset/"),
        ("real_dataset/valid.real.txt", "photos/val", "valid", "/real_dataset/"),
    ]:
        images = shutil.copytree(block_dataset / source / "images", (root / list_file).parent / directory)
        shutil.copytree(block_dataset / source / "labels", images, dirs_exist_ok=True)
        (root / list_file).write_text("".join(f"{prefix}{directory}/{image.name}\n" for image in images.glob("*.png")))
    monkeypatch.chdir(tmp_path)
    command_line = (
        f"train data=vwppe.yaml scheme=ycsvr root={root} model={tiny_model} imgsz=64 batch=4 samples=6 epochs=2"
    )
    assert cli.main(command_line.split()) == 0

    directory = tmp_path / "runs/train"
    weights = sorted(directory.glob("weights/*"))
    assert [path.name for path in weights] == ["best.pt", "real.pt", "virtual.pt"]
    plan = yaml.safe_load((directory / "config.yaml").read_bytes())["plan"]
    assert [stage["steps"] for stage in plan["stages"]] == [3, 5]
    assert pd.read_csv(directory / "results.csv").groupby("stage")["step"].max().to_dict() == {"virtual": 3, "real": 5}
    assert [(stage.source.images, stage.target.images) for stage in TrainResult.load(directory).stages] == [(9, 9)] * 2
    assert len((directory / "images/source.txt").read_text().splitlines()) == 6
    assert "9 target val images" in (directory / "report.html").read_text()
    assert not (directory / "resume").exists()
    output = capsys.readouterr().out
    assert output.index("6 source") < output.rindex("helmet") < output.index(f"Weights: {weights[0]}")

    command = [sys.executable, "-c", ULTRALYTICS_LOAD_SCRIPT, root / "real_dataset/valid/0.png", *weights]
    assert subprocess.check_output(command, text=True).splitlines()[-3:] == ["person"] * 3


@pytest.mark.parametrize(
    ("keys", "frozen"),
    [
        ({"scheme": "yvr"}, set()),
        ({"scheme": "ycvr"}, set()),
        ({"scheme": "ycmvr"}, set()),
        ({"scheme": "ycsvr"}, {"head"}),
        ({"scheme": "ycmsvr"}, {"head"}),
        ({"scheme": "backbone-tune"}, {"neck", "head"}),
        ({"scheme": "ycsvr", "freeze": "none"}, set()),
        ({"scheme": "ycvr", "freeze": "backbone+neck", "amp": True}, {"backbone", "neck"}),
    ],
)
def test_frozen_parts_stay_bit_identical_and_the_others_train(train, hash_weights, keys, frozen):
    result = train(**keys)
    virtual = result.weights.with_name("virtual.pt")
    assert {part for part in PARTS if hash_weights(virtual, part) == hash_weights(result.weights, part)} == frozen
    assert hash_weights(result.weights) == hash_weights(result.weights.with_name("real.pt"))


def test_backbone_transfer_resets_neck_and_head(train, hash_weights, block_weights):
    result = train(scheme="backbone-transfer", model=block_weights, freeze="backbone+neck")
    virtual = result.weights.with_name("virtual.pt")
    assert (
        hash_weights(result.weights, "backbone")
        == hash_weights(virtual, "backbone")
        != hash_weights(block_weights, "backbone")
    )
    assert hash_weights(result.weights, "neck") == hash_weights(block_weights, "neck") != hash_weights(virtual, "neck")


@pytest.mark.parametrize(
    ("scheme", "stream"), [("yr", "labelled"), ("oracle", "labelled"), ("source", "source"), ("source-hid", "source")]
)
def test_single_stage_scheme_reads_only_its_stream(train, scheme, stream):
    result = train(scheme=scheme)
    assert {path.stem for path in result.folder.glob("images/*")} == {stream, "source-val", "target-val"}
    assert [stage.steps for stage in result.stages] == [3]


def test_run_learns_from_random_weights(train):
    (stage,) = train(scheme="yr", steps=150, lr0=0.02, scale=0.1, hsv_s=0.1).stages
    assert stage.target.ap50 > 40


def test_seed_determines_weights(train, hash_weights):
    first, repeated, other = (hash_weights(train(scheme="ycmsvr", seed=seed).weights) for seed in (1, 1, 2))
    assert first == repeated != other


def test_nsa_reads_target_images_but_not_target_labels(train, hash_weights, dataset_copy, block_weights):
    def train_and_hash():
        result = train(scheme="nsa", data=dataset_copy / "data.yaml", model=block_weights, steps=2)
        return hash_weights(result.weights)

    expected_hash, photos = train_and_hash(), dataset_copy / "photos"
    for label in photos.glob("*/labels/*"):
        label.write_text("0 0.1 0.1 0.2 0.2\n")
    assert train_and_hash() == expected_hash
    for split in ("train", "val"):
        shutil.rmtree(photos / split / "labels")
    assert train_and_hash() == expected_hash
    for image in map(str, photos.glob("train/images/*")):
        cv2.imwrite(image, cv2.imread(image) // 2)
    assert train_and_hash() != expected_hash


def test_shot_adapts_to_unlabelled_directory_and_reports_no_score(
    train, hash_weights, block_dataset, block_weights, tmp_path, capsys
):
    photos = shutil.copytree(block_dataset / "photos/train/images", tmp_path / "site")
    result = train(scheme="shot", data=None, target=photos, model=block_weights)
    assert [hash_weights(result.weights, part) == hash_weights(block_weights, part) for part in PARTS] == [
        False,
        False,
        True,
    ]
    assert result.stages[-1].target is None
    assert "cannot be scored" in capsys.readouterr().out


def test_source_scheme_accepts_ultralytics_data_file_without_target(train, dataset_copy):
    data = dataset_copy / "renders/ultralytics.yaml"
    data.write_text("train: train/images\nval: val/images\nnames: [blue, red]")
    (stage,) = train(scheme="source", data=data).stages
    assert (stage.source.images, stage.target) == (9, None)
    with pytest.raises(YolonsaError, match="needs labelled target images"):
        train(scheme="ycsvr", data=data)


def test_target_without_val_labels_trains_and_reports_no_score(train, dataset_copy, capsys):
    shutil.rmtree(dataset_copy / "photos/val/labels")
    result = train(data=dataset_copy / "data.yaml")
    assert [(stage.steps, stage.target) for stage in result.stages] == [(3, None)] * 2
    assert "cannot be scored" in capsys.readouterr().out


def test_read_only_dataset_with_extraneous_files_gives_same_weights_and_is_unmodified(
    train, hash_weights, snapshot_directory, dataset_copy
):
    for images in dataset_copy.glob("*/*/images"):
        np.save(images / "0.npy", np.ones((120, 192), np.float32))
        for name in (".DS_Store", "._1.png", "Thumbs.db", "../labels/._1.txt", "../labels/desktop.ini"):
            (images / name).write_bytes(b"\0\5\26\7\xff")
    for path in dataset_copy.rglob("*"):
        path.chmod(0o555)
    snapshot = snapshot_directory(dataset_copy)
    assert hash_weights(train(data=dataset_copy / "data.yaml").weights) == hash_weights(train().weights)
    with pytest.raises(YolonsaError, match="among the images"):
        train(data=dataset_copy / "data.yaml", project=dataset_copy / "photos/train/images/runs")
    assert snapshot_directory(dataset_copy) == snapshot


def test_invalid_images_are_reported_before_training(train, dataset_copy, capsys):
    truncated_image, duplicate_image = (
        dataset_copy / "renders/train/images/3.png",
        dataset_copy / "photos/train/images/4.png",
    )
    truncated_image.write_bytes(truncated_image.read_bytes()[:2000])
    shutil.copy(dataset_copy / "photos/val/images/4.png", duplicate_image)
    train(data=dataset_copy / "data.yaml")
    plan, _ = capsys.readouterr().out.split("virtual: ", 1)
    assert all(text in plan for text in (str(truncated_image), str(duplicate_image), "8 source", "8 labelled"))


def test_mixed_image_formats_and_orientations_are_scored_correctly(train, dataset_copy, block_weights):
    """Portrait and landscape photos, stored as RGBA, in 16 bits, or rotated with an EXIF orientation."""
    rotation_exif = Image.Exif()
    rotation_exif[274] = 6
    for image in dataset_copy.glob("photos/*/images/*"):
        photo = Image.open(image).copy()
        if int(image.stem) < 3:
            photo.convert("RGBA").save(image)
        elif int(image.stem) < 6:
            cv2.imwrite(str(image), np.asarray(photo, np.uint16)[..., ::-1] * 257)
        else:
            photo.transpose(Image.Transpose.ROTATE_90).save(image, exif=rotation_exif)
    (dataset_copy / "data.yaml").write_text(
        "names: [red, blé]\nsource: {train: renders/train/images, val: renders/val/images, names: [blé, red]}\n"
        "target: {train: photos/train/images, val: photos/val/images, names: [blé, red]}"
    )
    _, stage = train(scheme="oracle", data=dataset_copy / "data.yaml", model=block_weights, lr0=1e-4, mosaic=0).stages
    assert stage.target.ap50 > 80


def test_tensorboard_scalars_match_results_csv(train):
    directory = train(scheme="source", tensorboard=True).folder
    scalar_events = EventAccumulator(str(directory / "tensorboard/source")).Reload().Scalars("loss/box")
    table = pd.read_csv(directory / "results.csv")
    assert [event.step for event in scalar_events] == [1, 2, 3]
    assert [event.value for event in scalar_events] == pytest.approx(table["loss/box"].tolist(), rel=1e-3)


def test_time_budget_sets_the_duration(train):
    seconds = 9
    timed_result = train(steps=None, time=seconds / 3600)
    virtual, real = (stage.steps for stage in timed_result.stages)
    assert virtual > real
    assert seconds / 5 < timed_result.seconds < seconds * 2  # a wide tolerance, for a loaded machine
    with pytest.raises(YolonsaError, match="spent before any training"):
        train(steps=None, time=1e-5)


def test_finished_run_of_format_1_opens(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "old")
    result = yolonsa.train(resume=directory)
    assert [(stage.name, stage.steps) for stage in result.stages] == [("virtual", 3), ("real", 3)]
    assert f"scores AP50 {result.stages[-1].target.ap50:.1f} on 9" in (directory / "report.html").read_text()
    assert Manifest.load(directory, TrainConfig()).scheme.stages[1].freeze == ["head"]


@pytest.mark.parametrize(
    ("keys", "names", "box_count"), [({"classes": "1"}, ["RED"], 9), ({"single_cls": True}, ["item"], 18)]
)
def test_class_keys_select_or_merge_classes(train, short_run_keys, keys, names, box_count):
    result = train(scheme="source", steps=1, **keys)
    assert result.names == names
    for score in (result.stages[-1].target, yolonsa.val(model=result.weights, data=short_run_keys["data"]).target):
        assert [row.boxes for row in score.classes.values()] == [box_count]


def test_automatic_batch_on_a_cpu_keeps_the_default_and_says_so(train, capsys):
    train(scheme="source", steps=1, batch=-1, close_mosaic=1, warmup_epochs=1)
    assert "Stage 'source' keeps batch=16" in capsys.readouterr().out
    train(scheme="source", steps=1, verbose=False)
    assert not capsys.readouterr().out
