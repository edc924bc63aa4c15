import json

import pytest

from yolonsa import YolonsaError
from yolonsa.datasets.data_file import load_data

BOX = " 0.5 0.5 0.2 0.2\n"


@pytest.fixture
def write_ultralytics_dataset(tmp_path, write_image, write_file):
    def write(name, text):
        for split in ("train", "valid"):
            write_image(tmp_path / name / split / "images/a.jpg")
            write_file(tmp_path / name / split / "labels/a.txt", f"0{BOX}1{BOX}1 0.1 0.1 0.1 0.1")
        return str(write_file(tmp_path / name / "data.yaml", text))

    return write


@pytest.fixture
def sim(write_ultralytics_dataset):
    return write_ultralytics_dataset(
        "sim", "train: train/images\nval: valid/images\nnames: {0: helmet, 1: vest}\ndownload: exit(1)"
    )


def read_classes(domain, split="train"):
    return [record.classes.tolist() for record in domain.read_split(split).labelled]


@pytest.mark.parametrize("start", ["../", "construction-safety-2/", "C:\\Users\\me\\export\\"])
def test_stale_export_paths_resolve_beside_data_file(write_ultralytics_dataset, tmp_path, start):
    text = f"path: /gone\ntrain: {start}train/images\nval: {start}valid/images\ntest: ../test\nnames: [a, b]\nnc: 2"
    source = load_data(write_ultralytics_dataset("export", text)).source
    assert source.list_images("val") == [str(tmp_path / "export/valid/images/a.jpg")]


def test_classes_match_by_name_across_domains(write_ultralytics_dataset, sim):
    data = load_data(sim, target=write_ultralytics_dataset("real", "train: train/images\nnames: [' VEST', Helmet]"))
    assert data.names == ["helmet", "vest"]
    assert (read_classes(data.source), read_classes(data.target)) == ([[0, 1, 1]], [[1, 0, 0]])


def test_labels_are_mapped_to_model_classes(sim):
    split = load_data(sim, names=["person", "dog", "Vest"]).source.read_split("train")
    assert split.records[0].classes.tolist() == [2, 2]
    assert split.notes == {"boxes of other classes dropped (helmet 1)": 1}


def test_classes_key_merges_and_drops(write_ultralytics_dataset):
    text = "names: [car]\nsource: {train: train, names: [car, Van], classes: {van: Car}}"
    assert read_classes(load_data(write_ultralytics_dataset("sim", text)).source) == [[0, 0]]


def test_class_names_match_across_unicode_forms(write_ultralytics_dataset):
    text = "names: [bébé]\nsource: {train: train, names: [car, Be\u0301be\u0301]}"
    assert read_classes(load_data(write_ultralytics_dataset("sim", text)).source) == [[0, 0]]


def test_root_replaces_base_directory(sim, write_file, tmp_path):
    file = write_file(tmp_path / "elsewhere/two.yaml", "names: [a, b]\nsource: {path: sim, train: train}")
    assert read_classes(load_data(str(file), root=str(tmp_path)).source) == [[0, 1, 1]]


@pytest.mark.parametrize(
    ("image", "label"),
    [("a.jpg", "a.txt"), ("a.jpg", "labels/a.txt"), ("a.jpg", "../labels/a.txt"), ("images/a.jpg", "labels/a.txt")],
)
def test_target_directory_finds_labels_and_class_list(sim, write_image, write_file, tmp_path, image, label):
    write_image(tmp_path / "photos" / image)
    label = write_file(tmp_path / "photos" / label, f"0{BOX}")
    assert read_classes(load_data(sim, target=str(tmp_path / "photos")).target) == [[0]]
    write_file(label.with_name("classes.txt"), "vest\nhelmet\n")
    assert read_classes(load_data(sim, target=str(tmp_path / "photos")).target) == [[1]]


def test_target_directory_ignores_labels_of_sibling_images(sim, write_image, tmp_path):
    write_image(tmp_path / "sim/train/photos/a.jpg")
    assert read_classes(load_data(sim, target=str(tmp_path / "sim/train/photos")).target) == []


def test_target_directory_with_splits_and_voc_or_coco_labels(write_image, write_file, tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    write_file(tmp_path / "voc/valid/a.xml", f"<annotation><object><name>vest</name>{box}</object></annotation>")
    coco = {
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "categories": [{"id": 4, "name": "vest"}],
        "annotations": [{"image_id": 0, "category_id": 4, "bbox": [0, 0, 9, 9]}],
    }
    write_file(tmp_path / "coco/valid/_annotations.coco.json", json.dumps(coco))
    for kind in ("voc", "coco"):
        for split in ("train", "valid"):
            write_image(tmp_path / kind / split / "a.jpg")
        target = load_data(None, target=str(tmp_path / kind), names=["helmet", "vest"]).target
        assert (read_classes(target), read_classes(target, "val")) == ([], [[1]])


def test_unsupported_image_format_is_named(sim, write_file, tmp_path):
    write_file(tmp_path / "photos/a.DNG", "")
    with pytest.raises(YolonsaError, match=r"a\.DNG is not supported"):
        load_data(sim, target=str(tmp_path / "photos")).target.read_split("train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [a, b]\nsource: {trian: train}", "Unknown key 'trian'. Did you mean 'train'"),
        ("names: [a, b]\nsource: {format: vocc}", "Did you mean 'voc'"),
        ("names: [car]\nsource: {names: [van, bus], classes: {vann: car}}", "Did you mean 'van'"),
        ("names: [car]\nsource: {names: [van, bus], classes: {van: carr}}", "Did you mean 'car'"),
        ("names: [car]\nsource: {names: [van, bus]}", "None of the source's classes"),
        ("names: [car, Car]\ntrain: train", "twice"),
        ("names: [yes, no]\ntrain: train", "Put it in quotes"),
        ("names: {0: a, 2: b}\ntrain: train", "without a gap"),
        ("train: train", "names: should list the classes"),
        ("names: [a, b]\ntrain: x/trian", r"Cannot find \S+/sim/x/trian or \S+/sim/trian"),
        ("names: [a, b]\nsource: {format: voc, train: train}", "holds yolo annotations for it. Set format: yolo"),
        ("names: [a, b]\nsource: {format: images, train: train}", "Only 0 of the source's 1 training images"),
        ("names: [a, b]\nnc: 3\ntrain: train", "nc: is 3, but names: lists 2"),
        ("names: [a, b]\nsource: {variant: fog}", "is for format cityscapes alone"),
        ("names: [a, b]", "needs source: and target:"),
    ],
)
def test_invalid_data_file_gives_single_line_error(write_ultralytics_dataset, text, message):
    with pytest.raises(YolonsaError, match=message) as error:
        load_data(write_ultralytics_dataset("sim", text)).source.read_split("train")
    assert "\n" not in str(error.value)
