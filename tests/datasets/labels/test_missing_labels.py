"""A label that is not there is not background: empty files, unannotated classes and unedited predictions."""

import pytest

from yolonsa import YolonsaError
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.labels.marks import COCO_CHECKSUM_KEY, compute_coco_checksum, mark_yolo_text
from yolonsa.datasets.splits.selection import select_scored_records, select_splits

ROW = "0 0.500000 0.500000 0.500000 0.500000\n"
NAMES = [f"{index:02}.jpg" for index in range(40)]


@pytest.fixture(params=["yolo", "coco", "voc", "labelme"])
def annotate(request, create_coco):
    """Return the files of 40 photos, of which those at `indices` have a box and the others an empty label."""
    box = "<object><name>crate</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object>"
    suffix, empty, annotated = {
        "voc": ("xml", "<annotation></annotation>", f"<annotation>{box}</annotation>"),
        "labelme": ("json", {"shapes": []}, {"shapes": [{"label": "crate", "points": [[1, 1], [9, 9], [1, 9]]}]}),
    }.get(request.param, ("txt", "", ROW))

    def create(indices):
        files = {f"photos/{name}": None for name in NAMES}
        if request.param == "coco":
            coco = create_coco(*NAMES)
            return files | {"photos/x.json": coco | {"annotations": [coco["annotations"][index] for index in indices]}}
        return files | {f"photos/{index:02}.{suffix}": annotated if index in indices else empty for index in range(40)}

    return create


@pytest.mark.parametrize(
    ("indices", "labelled_count", "note"),
    [
        (range(4), 4, "36 of 40 images have empty labels, and are unlabelled"),
        ([index for index in range(40) if index % 5], 40, "8 of 40 images have empty labels, and are background"),
    ],
)
def test_share_of_empty_labels_decides_their_meaning(load_target, annotate, indices, labelled_count, note):
    splits = select_scored_records(load_target(annotate(indices)), None)
    assert len(splits.val["target"]) == labelled_count
    assert any(note in line for line in splits.notes)


@pytest.mark.parametrize("indices", [range(0, 40, 2), range(30)], ids=["half", "interrupted"])
def test_ambiguous_empty_labels_raise_until_background_is_set(load_target, annotate, indices):
    with pytest.raises(YolonsaError, match="background: true or background: false"):
        select_splits(load_target(annotate(indices)), {"labelled"})
    for value, expected_count in (("true", 40), ("false", len(indices))):
        assert (
            len(load_target({"photos/data.yaml": f"background: {value}"}).target.find_labels("train")) == expected_count
        )


def test_top_level_background_applies_to_target_directory(write_tree, tmp_path):
    write_tree({"sim.yaml": "train: sim\nnames: [crate]\nbackground: true", "photos/a.jpg": None, "photos/a.txt": ""})
    write_tree({"sim/a.jpg": None})
    assert len(load_data(str(tmp_path / "sim.yaml"), str(tmp_path / "photos")).target.find_labels("train")) == 1


def test_directory_named_background_settles_empty_labels(load_target):
    files = {}
    for index in range(10):
        stem = f"photos/{'site' if index < 4 else 'backgrounds'}/{index}"
        files |= {f"{stem}.jpg": None, f"{stem}.txt": ROW * (index < 4)}
    assert len(load_target(files).target.find_labels("train")) == 10


def test_class_without_box_or_outside_class_list_is_unannotated(load_target):
    files = {"photos/a/0.jpg": None, "photos/a/0.txt": ROW, "photos/a/classes.txt": "crate\ndrum"}
    assert load_target(files).target.read_split("train").records[0].annotated.tolist() == [True, False]
    files = {"photos/b/0.jpg": None, "photos/b/0.txt": ROW, "photos/b/classes.txt": "drum"}
    first, second = load_target(files).target.read_split("train").records
    assert (first.annotated, second.annotated.tolist()) == (None, [False, True])


def test_val_labels_do_not_mark_training_classes_as_annotated(load_target):
    files = {"photos/train/0.jpg": None, "photos/train/0.txt": ROW, "photos/val/0.jpg": None}
    splits = select_splits(load_target(files | {"photos/val/0.txt": f"1{ROW[1:]}"}), {"labelled"})
    assert splits.streams["labelled"][0].annotated.tolist() == [True, False]


@pytest.mark.parametrize(
    ("role", "split", "is_crowd", "message"),
    [
        ("source", "train", None, "source's train split has no box of crate"),
        ("source", "train", 1, "source's train split has only ignore regions"),
        ("target", "train", 1, "target's train split has only ignore regions"),
        ("target", "val", 1, "target's val split has only ignore regions"),
    ],
)
def test_split_without_objects_raises(write_tree, create_coco, tmp_path, role, split, is_crowd, message):
    coco = create_coco("a.jpg", iscrowd=is_crowd) | ({} if is_crowd else {"annotations": [], "categories": []})
    write_tree({"a.jpg": None, "a.json": coco, "x.yaml": f"names: [crate]\n{role}: {{format: coco, {split}: a.json}}"})
    with pytest.raises(YolonsaError, match=message):
        select_splits(load_data(str(tmp_path / "x.yaml")), {"source", "labelled"})


def test_unedited_yolo_predictions_are_not_ground_truth(load_target, read_boxes):
    files = {f"photos/val/{name}.jpg": None for name in "ab"}
    files |= {"photos/val/a.txt": mark_yolo_text(ROW), "photos/val/b.txt": f"1{mark_yolo_text(ROW)[1:]}"}
    assert read_boxes(files) == {"photos/val/b.jpg": [(1, 16, 12, 48, 36)]}
    assert any("1 labels are unchanged" in note for note in select_scored_records(load_target({}), None).notes)
    assert read_boxes({"photos/labels/val/a.txt": ROW})["photos/val/a.jpg"] == [(0, 16, 12, 48, 36)]


def test_unedited_coco_predictions_are_not_ground_truth(read_boxes, create_coco):
    coco = create_coco("a.jpg", "b.jpg")
    for image in coco["images"]:
        image[COCO_CHECKSUM_KEY] = compute_coco_checksum([(1, [16, 12, 32, 24])])
    coco["annotations"][1]["bbox"] = [16, 12, 32, 25]
    assert list(read_boxes({"photos/a.jpg": None, "photos/b.jpg": None, "photos/x.json": coco})) == ["photos/b.jpg"]


def test_source_trains_on_predictions_and_does_not_score_them(write_tree, tmp_path):
    write_tree({f"sim/{name}": None for name in NAMES[:10]} | {"data.yaml": "train: sim\nnames: [crate]"})
    write_tree({f"sim/{name[:2]}.txt": mark_yolo_text(ROW) for name in NAMES[:10]})
    splits = select_splits(load_data(str(tmp_path / "data.yaml")), {"source"})
    assert (len(splits.streams["source"]), splits.val["source"]) == (10, [])
