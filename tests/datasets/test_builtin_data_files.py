"""The built-in data files, on small trees in each dataset's published layout."""

import json

import cv2
import numpy as np
import pytest

from yolonsa import YolonsaError, files
from yolonsa.constants import IGNORE
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits.selection import select_splits

pytestmark = pytest.mark.usefixtures("isolated_cache")


@pytest.mark.parametrize("name", sorted(files.list_builtin_configs("data").keys() - {"demo"}))
def test_missing_dataset_error_names_download(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(YolonsaError, match=rf"Cannot find {tmp_path}/.* Get .* set root= to a directory that contains"):
        load_data(f"{name}.yaml")


@pytest.mark.parametrize("lists", ["", "dataset_1088x612"])
def test_vwppe_layout(tmp_path, write_image, write_file, lists):
    virtual, real = tmp_path / "virtual_dataset", tmp_path / "real_dataset"
    renders = [virtual / f"dataset_1088x612/29_03/{clip}/000001.png" for clip in ("000", "001")]
    for index, image in enumerate([*renders, real / "train/a.JPG", real / "valid/a.jpeg"]):
        write_file(write_image(image).with_suffix(".txt"), f"{index + 2} 0.5 0.5 0.2 0.2 \n")
    write_file(virtual / lists / "train.virtual.txt", "/dataset_1088x612/29_03/000/000001.png\n")
    write_file(virtual / lists / "valid.virtual.txt", "C:\\dataset_1088x612\\29_03\\001\\000001.png\r\n")
    write_file(real / "train.real.txt", "/real_dataset/train/a.JPG\n")
    write_file(real / "valid.real.txt", "a.jpeg\n")
    data = load_data("vwppe.yaml", root=str(tmp_path))
    splits = select_splits(data, {"source", "labelled"})
    lists = [splits.streams["source"], splits.val["source"], splits.streams["labelled"], splits.val["target"]]
    expected = ["welding mask", "ear protection", "chest", "high-visibility vest"]
    assert [data.names[record.classes[0]] for (record,) in lists] == expected
    assert [note for note in splits.notes if "not annotated" not in note] == []


@pytest.fixture
def street_root(tmp_path, write_image, write_file):
    mask = np.zeros((48, 64), np.uint16)
    mask[:12, :16], mask[12:, 32:], mask[24:, :8] = 26001, 33000, 26
    weathers = {
        "": [""],
        "_foggy": [f"_foggy_beta_{beta}" for beta in (0.005, 0.01, 0.02)],
        "_rain": [f"_rain_alpha_0.02_beta_0.01_dropsize_0.005_pattern_{pattern}" for pattern in (1, 2)],
    }
    for split, city in {"train": "ulm", "val": "lindau"}.items():
        frame = f"{split}/{city}/{city}_000000_000019"
        write_file(
            tmp_path / f"cityscapes/gtFine/{frame}_gtFine_instanceIds.png", cv2.imencode(".png", mask)[1].tobytes()
        )
        for weather, endings in weathers.items():
            for ending in endings:
                write_image(tmp_path / f"cityscapes/leftImg8bit{weather}/{frame}_leftImg8bit{ending}.png")
        box = {"x1": 0, "y1": 0, "x2": 16, "y2": 12}
        labels = [{"category": name, "box2d": box} for name in ("bike", "other person", "train")]
        frames = [{"name": f"{t}.jpg", "attributes": {"timeofday": t}, "labels": labels} for t in ("daytime", "night")]
        write_file(tmp_path / f"bdd100k/labels/bdd100k_labels_images_{split}.json", json.dumps(frames))
        for item in frames:
            write_image(tmp_path / "bdd100k/images/100k" / split / item["name"])
    write_image(tmp_path / "kitti/training/image_2/000000.png")
    write_file(tmp_path / "kitti/training/label_2/000000.txt", "Car 0 0 0 0 0 16 12 1 1 1 0 0 9 0\n")
    write_image(tmp_path / "sim10k/VOC2012/JPEGImages/3384645.jpg")
    box = "<bndbox><xmin>0</xmin><ymin>1</ymin><xmax>16</xmax><ymax>12</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("car", "motorbike"))
    write_file(tmp_path / "sim10k/VOC2012/Annotations/3384645.xml", f"<annotation>{objects}</annotation>")
    return str(tmp_path)


@pytest.mark.parametrize(
    ("name", "images", "published", "labels"),
    [
        ("sim10k-cityscapes", 1, "2,975", ["car", IGNORE]),
        ("sim10k-foggy", 1, "2,975", ["car", IGNORE]),
        ("kitti-cityscapes", 1, "2,975", ["car", IGNORE]),
        ("kitti-foggy", 1, "2,975", ["car", IGNORE]),
        ("cityscapes-foggy", 1, "2,975", ["car", "bicycle", IGNORE]),
        ("cityscapes-rain", 2, "9,432", ["car", "bicycle", IGNORE]),
        ("cityscapes-bdd100k", 1, "36,728", ["bicycle", IGNORE]),
    ],
)
def test_street_benchmark_layouts(street_root, name, images, published, labels):
    data = load_data(f"{name}.yaml", root=street_root)
    splits = select_splits(data, {"source", "unlabelled"})
    (source,) = splits.streams["source"]
    assert source.boxes[source.classes == data.names.index("car")].tolist() == [[0, 0, 0.25, 0.25]]
    assert len(splits.streams["unlabelled"]) == len(splits.val["target"]) == images
    actual = [IGNORE if index == IGNORE else data.names[index] for index in splits.val["target"][0].classes]
    assert sorted(actual, key=str) == sorted(labels, key=str)
    assert f"Target train: {images} images found, where the published dataset has {published}." in splits.notes
