import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from torchvision.ops import box_iou

import yolonsa
from yolonsa import YolonsaError, cli
from yolonsa.config import LabelConfig
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits.selection import load_image_lists, select_splits
from yolonsa.detectors.loading import build_detector
from yolonsa.engine.inference.active_learning import compute_informativeness, select_informative_images
from yolonsa.engine.label import label
from yolonsa.evaluation.matching import Detections

NAMES = ["red", "blé"]


@pytest.fixture
def run_label(block_weights, tmp_path):
    return lambda source, **overrides: label(
        LabelConfig(model=block_weights, source=source, project=tmp_path / "out", **overrides)
    )


@pytest.fixture
def photos(block_dataset, tmp_path):
    """A dataset with 9 val images, and 3 + 6 train images in two subdirectories, of which 2 are labelled."""
    directory = shutil.copytree(block_dataset / "photos/val", tmp_path / "site photos/val").parent
    for index in range(9):
        path = directory / "train" / f"cam{int(index > 2)}" / f"{index % 6}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(block_dataset / f"photos/train/images/{index}.png", path)
        if index < 2:
            shutil.copy(block_dataset / f"photos/train/labels/{index}.txt", path.parent)
    (directory / "classes.txt").write_text("blé\nred\n", "utf-8")  # not the model's order
    return directory


def read_predicted_records(data_file):
    return load_data(str(data_file), names=NAMES).source.read_split("train").records


def select_target_splits(target):
    return select_splits(load_data(None, str(target), names=NAMES), {"labelled", "unlabelled"})


def correct_label(result, image):
    """Replace the predictions of `image` with one box of class 0, and return the path of its original."""
    copy = image.relative_to(result.folder).as_posix()
    if (coco_path := result.folder / "pick.json").exists():
        content = json.loads(coco_path.read_text())
        [image_id] = [entry["id"] for entry in content["images"] if f"images/{entry['file_name']}" == copy]
        content["annotations"] = [row for row in content["annotations"] if row["image_id"] != image_id]
        content["annotations"].append({"id": 999, "image_id": image_id, "category_id": 1, "bbox": [9, 9, 50, 50]})
        coco_path.write_text(json.dumps(content))
    else:
        (result.folder / copy.replace("images", "labels", 1)).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
    return json.loads((result.folder / "originals.json").read_text())["originals"][copy]


@pytest.mark.parametrize("label_format", ["yolo", "coco"])
def test_written_labels_match_ground_truth_and_are_never_scored(run_label, block_dataset, block_weights, label_format):
    result = run_label(block_dataset / "photos/val", format=label_format)  # it has a subdirectory named images
    truths = load_data(str(block_dataset / "data.yaml"), names=NAMES).target.read_split("val").records
    for record, truth in zip(read_predicted_records(result.data), truths, strict=True):
        ious, nearest = box_iou(torch.from_numpy(record.boxes), torch.from_numpy(truth.boxes)).max(1)
        assert (ious > 0.6).all() and record.classes.tolist() == truth.classes[nearest.numpy()].tolist()
    assert sum(result.counts.values()) >= 9 and (result.folder / "images/0.png").is_file()
    with pytest.raises(YolonsaError, match="No val image has a labelled box"):
        yolonsa.val(model=block_weights, target=result.folder)
    if label_format == "coco":
        assert len(COCO(str(result.folder / "annotations.json")).anns) == sum(result.counts.values())


def test_image_without_detections_is_unlabelled_and_no_name_collides(run_label, block_dataset, tmp_path):
    for name in ["classes.png", "a/b.png", "a/b.bmp", "images/a/b.png"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(block_dataset / "photos/val/images/0.png").save(tmp_path / "in" / name)
    result = run_label(tmp_path / "in", conf=0.5, pick=3)
    assert [len(record.boxes) for record in read_predicted_records(result.data)] == [2] * 4
    assert (result.folder / "labels/a/classes.txt").read_text("utf-8").split() == NAMES
    assert len(result.picked) == 1  # the images are duplicates
    empty_directory = run_label(tmp_path / "in", conf=1).folder
    assert {path.name for path in empty_directory.rglob("*.txt")} == {"classes.txt"}


@pytest.mark.parametrize(("label_format", "source"), [("yolo", "train"), ("coco", ".")])
def test_printed_command_trains_on_corrections_with_all_images_and_the_same_val(
    short_run_keys,
    block_weights,
    photos,
    stub_report,
    snapshot_directory,
    tmp_path,
    monkeypatch,
    capsys,
    label_format,
    source,
):
    monkeypatch.chdir(tmp_path)
    Path("scheme.yaml").write_text("stages: [{name: all, streams: {source: 1, labelled: 1, unlabelled: 1}, steps: 1}]")
    snapshot, keys = snapshot_directory(photos), {"scheme": "scheme.yaml", "batch": 3, "steps": 1, "device": "cpu"}
    run_directory = yolonsa.train(**short_run_keys | keys | {"model": block_weights, "target": photos}).folder
    for round_index, candidate_count in enumerate((7, 5)):
        before = load_image_lists(run_directory)
        result = yolonsa.label(
            model=run_directory / "weights/best.pt", source=photos / source, pick=3, format=label_format
        )
        assert (result.images, len(result.picked)) == (candidate_count, 3)
        corrected = {str(photos / correct_label(result, image)) for image in result.picked[:2]}
        command = shlex.split(capsys.readouterr().out.splitlines()[-1])
        assert cli.main([*command[1:], *(f"{key}={value}" for key, value in keys.items())]) == 0
        run_directory = tmp_path / f"runs/train{round_index + 2}"
        expected = before | {"labelled": before["labelled"] | corrected, "unlabelled": before["unlabelled"] - corrected}
        assert load_image_lists(run_directory) == expected and corrected <= before["unlabelled"]
    records = select_target_splits(result.folder / "pick.yaml").streams["labelled"]
    assert [record.classes.tolist() for record in records if record.image in corrected] == [[NAMES.index("blé")]] * 2
    assert snapshot_directory(photos) == snapshot


def test_pick_finds_the_val_split_beside_the_source(run_label, photos):
    result = run_label(photos / "train", pick=20)
    expected = {f"images/cam{int(index > 2)}/{index % 6}.png" for index in range(2, 9)}
    assert {path.relative_to(result.folder).as_posix() for path in result.picked} == expected
    assert len(select_target_splits(result.folder / "pick.yaml").val["target"]) == 9
    with pytest.raises(YolonsaError, match="no candidate: all 9 images"):
        run_label(photos / "val/images", pick=1)


def test_corrections_do_not_change_a_held_out_val_split(run_label, block_dataset, tmp_path):
    for split in ("photos/train", "photos/val", "renders/train"):
        shutil.copytree(block_dataset / split, tmp_path / "site" / split.replace("/", "_"))
    for path in sorted((tmp_path / "site").rglob("*.txt"))[::2]:
        path.unlink()
    before, result = select_target_splits(tmp_path / "site"), run_label(tmp_path / "site", pick=30)
    for image in result.picked:
        correct_label(result, image)
    after = select_target_splits(result.folder / "pick.yaml")
    assert [record.image for record in after.val["target"]] == [record.image for record in before.val["target"]] != []
    assert len(after.streams["labelled"]) == len(before.streams["labelled"]) + len(result.picked)


def test_labels_copied_beside_the_originals_are_matched(run_label, photos):
    result = run_label(photos / "train", pick=1)
    original = photos / correct_label(result, result.picked[0])
    shutil.copytree(
        result.folder / "labels", photos / "train", ignore=shutil.ignore_patterns("classes.txt"), dirs_exist_ok=True
    )
    images = {record.image for record in select_target_splits(photos).streams["labelled"]}
    assert images == set(map(str, [original, photos / "train/cam0/0.png", photos / "train/cam0/1.png"]))


def test_corrections_follow_the_class_mapping_of_the_dataset(run_label, photos):
    (photos / "classes.txt").write_text("bleu\nrouge\n")
    (photos / "data.yaml").write_text("classes: {bleu: blé, rouge: red}", "utf-8")
    result = run_label(photos, pick=1)
    original = str(photos / correct_label(result, result.picked[0]))
    records = select_target_splits(result.folder / "pick.yaml").streams["labelled"]
    assert [record.classes.tolist() for record in records if record.image == original] == [[0]]


def test_uncertainty_and_rarity_increase_informativeness():
    def create_detections(*objects):
        classes, scores = np.array(objects).reshape(-1, 2).T
        return Detections(np.zeros((len(objects), 4)), classes.astype(np.int16), scores)

    rare, uncertain, confident, empty = compute_informativeness(
        [create_detections((1, 0.4)), create_detections((0, 0.4)), create_detections((0, 0.95)), create_detections()],
        np.full(2, 0.4),
    )
    assert rare > uncertain > confident > empty == 0


def test_selects_the_most_informative_image_of_each_cluster(tmp_path):
    images = [str(tmp_path / f"{index}.png") for index in range(12)]
    for index, image in enumerate(images):
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (16, 16, 3), np.uint8)).save(image)
    features = torch.eye(3).repeat_interleave(4, 0)
    informativeness = np.array([9, 8, 8, 8, 1, 3, 1, 1, 1, 1, 1, 2.0])
    assert select_informative_images(images, informativeness, features, 3) == [0, 5, 11]
    assert sorted(select_informative_images(images, np.zeros(12), features, 50)) == list(range(12))


def test_labeller_replaces_the_boxes_of_the_classes_that_it_knows(block_dataset, block_weights, tmp_path):
    untrained = build_detector(str(block_weights), ["red", "blé"], pretrained=False).eval()
    untrained.save(tmp_path / "untrained.pt", 64)
    keys = {"source": block_dataset / "photos/train/images", "project": tmp_path / "out", "conf": 0.3}
    assert sum(yolonsa.label(model=tmp_path / "untrained.pt", **keys).counts.values()) == 0
    counts = yolonsa.label(model=tmp_path / "untrained.pt", labeller=block_weights, **keys).counts
    assert counts == pytest.approx({"red": 9, "blé": 9}, abs=2)


def test_data_adds_a_foundation_labeller(block_dataset, block_weights, tiny_vit_directory, tmp_path, capsys):
    keys = {"data": block_dataset / "data.yaml", "foundation": tiny_vit_directory, "foundation_views": 8}
    result = yolonsa.label(model=block_weights, source=block_dataset / "photos/train/images", project=tmp_path, **keys)
    assert "initial+foundation" in capsys.readouterr().out
    assert min(result.counts.values()) >= 3
