"""Which label file belongs to which image, and which class list its ids refer to."""

import pytest

from yolonsa import YolonsaError

CRATE_ROW, DRUM_ROW = "0 0.5 0.5 0.5 0.5\n", "1 0.5 0.5 0.5 0.5\n"
CRATE, DRUM = [(0, 16, 12, 48, 36)], [(1, 16, 12, 48, 36)]
BOX = "<bndbox><xmin>17</xmin><ymin>13</ymin><xmax>48</xmax><ymax>36</ymax></bndbox>"
DRUM_XML = f"<annotation><object><name>drum</name>{BOX}</object></annotation>"


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("train/a.jpg", "labels/train/a.txt"),
        ("cam0/day/a.jpg", "cam0/day/a.txt"),
        ("cam0/day/a.jpg", "labels/cam0/day/a.txt"),
        ("cam0/day/a.jpg", "cam0/day/cam0_day_a.txt"),
        ("images/cam0/a.jpg", "labels/a.txt"),
        ("images/a.jpg", "a.txt"),
        ("a.jpg", "a.jpg.txt"),
        ("A.JPG", "Labels/a.TXT"),
    ],
)
def test_label_is_found(read_boxes, image, label):
    assert read_boxes({f"photos/{image}": None, f"photos/{label}": DRUM_ROW}) == {f"photos/{image}": DRUM}


@pytest.mark.parametrize("path", ["photos", "photos/val"])
@pytest.mark.parametrize("other", ["train", "cam1"])
def test_label_with_two_possible_images_raises(read_boxes, other, path):
    files = {"photos/val/0.jpg": None, f"photos/{other}/0.jpg": None, "photos/labels/0.txt": CRATE_ROW}
    with pytest.raises(YolonsaError, match=r"labels/0\.txt may label"):
        read_boxes(files, path)


def test_shared_label_goes_to_image_without_own_label(read_boxes):
    files = {"photos/cam0/0.jpg": None, "photos/cam1/0.jpg": None, "photos/cam0/0.txt": CRATE_ROW}
    assert read_boxes(files | {"photos/labels/0.txt": DRUM_ROW}) == {
        "photos/cam0/0.jpg": CRATE,
        "photos/cam1/0.jpg": DRUM,
    }


def test_label_of_deleted_image_does_not_move_to_other_split(read_boxes):
    files = {"photos/train/1.jpg": None, "photos/val/0.jpg": None, "photos/labels/train/0.txt": DRUM_ROW}
    assert read_boxes(files | {"photos/labels/train/1.txt": CRATE_ROW}) == {"photos/train/1.jpg": CRATE}


def test_images_with_one_stem_share_label_only_if_same_picture(read_boxes, write_image, tmp_path):
    with pytest.raises(YolonsaError, match=r"a\.txt may label"):
        read_boxes({"photos/a.jpg": None, "photos/a.png": None, "photos/a.txt": CRATE_ROW})
    assert read_boxes({"photos/a_png.txt": DRUM_ROW}) == {"photos/a.jpg": CRATE, "photos/a.png": DRUM}
    for suffix in ("jpg", "png"):
        write_image(tmp_path / f"converted/a.{suffix}", scene=1)
    assert read_boxes({"converted/a.txt": CRATE_ROW}, "converted") == {"converted/a.jpg": CRATE}


@pytest.mark.parametrize("text", ["", "two drums on a pallet", DRUM_ROW])
def test_text_file_does_not_hide_voc_labels(read_boxes, text):
    files = {"photos/a.jpg": None, "photos/b.jpg": None, "photos/a.xml": DRUM_XML, "photos/b.xml": DRUM_XML}
    assert read_boxes(files | {"photos/a.txt": text}) == {"photos/a.jpg": DRUM, "photos/b.jpg": DRUM}


@pytest.mark.parametrize(("name", "text"), [("a.xml", DRUM_XML), ("labels/a.txt", DRUM_ROW)])
def test_two_labels_that_differ_raise(read_boxes, name, text):
    with pytest.raises(YolonsaError, match=r"give different boxes for \S+a\.jpg"):
        read_boxes({"photos/a.jpg": None, "photos/a.txt": CRATE_ROW, f"photos/{name}": text})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("predictions/img_7.txt", CRATE_ROW, "holds yolo annotations for it. Move it"),
        ("annotations.xml", '<annotations><image name="img_7.jpg"><box/></image></annotations>', "CVAT XML"),
        ("export.json", [{"image": "/upload/img_7.jpg", "label": [{"rectanglelabels": []}]}], "Label Studio JSON"),
        ("boxes.csv", "filename,class,xmin,ymin,xmax,ymax\nimg_7.jpg,drum,1,1,9,9\n", "CSV"),
        ("export.json", [{"image": "/upload/8f3a-img_7.jpg", "label": [{"rectanglelabels": []}]}], "Label Studio"),
        ("ann/img_7.jpg.json", {"objects": [{"classTitle": "drum"}]}, "Supervisely JSON"),
        ("labels/img-007.txt", CRATE_ROW, r"img-007\.txt matches no image, and \S+img_7\.jpg has no label"),
    ],
)
def test_unused_annotations_of_unlabelled_image_raise(read_boxes, name, content, message):
    with pytest.raises(YolonsaError, match=message):
        read_boxes({"photos/img_7.jpg": None, f"photos/{name}": content})
    assert read_boxes({"photos/img_7.txt": DRUM_ROW}) == {"photos/img_7.jpg": DRUM}


@pytest.mark.parametrize("names", ["", "names: [crate, drum]\ntrain: train\nval: val"])
def test_each_class_list_applies_to_labels_beside_it(read_boxes, names):
    files = {"photos/data.yaml": names} if names else {}
    for split, classes in {"train": "crate\ndrum", "val": "drum\ncrate"}.items():
        files |= {f"photos/{split}/a.jpg": None, f"photos/{split}/a.txt": CRATE_ROW}
        files[f"photos/{split}/classes.txt"] = classes
    assert read_boxes(files) == {"photos/train/a.jpg": CRATE, "photos/val/a.jpg": DRUM}


@pytest.mark.parametrize("file", ["classes.txt", "labels/classes.txt", "obj.names", "val/CLASSES.TXT"])
def test_class_list_elsewhere_in_dataset_applies(read_boxes, file):
    files = {"photos/train/a.jpg": None, "photos/labels/train/a.txt": CRATE_ROW, f"photos/{file}": "drum\ncrate"}
    assert read_boxes(files) == {"photos/train/a.jpg": DRUM}


def test_split_directory_uses_names_of_its_export(read_boxes):
    files = {"export/valid/images/a.jpg": None, "export/valid/labels/a.txt": CRATE_ROW}
    files["export/data.yaml"] = "val: ../valid/images\nnames: [drum, crate]"
    assert read_boxes(files, "export/valid") == {"export/valid/images/a.jpg": DRUM}


def test_class_name_starting_with_hash_keeps_its_id(read_boxes):
    files = {"photos/a.jpg": None, "photos/a.txt": DRUM_ROW, "photos/classes.txt": "#10 bolt\ncrate\ndrum"}
    assert read_boxes(files) == {"photos/a.jpg": CRATE}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/classes.txt": ""}, "lists no classes"),
        ({"a/classes.txt": "# my classes\ncrate"}, "may be a class or a comment"),
        ({"a/classes.txt": "crate\ndrum", "a/obj.names": "drum\ncrate"}, "list different classes"),
        ({"b/classes.txt": "crate\ndrum", "c/classes.txt": "drum\ncrate"}, "list different classes"),
        ({"classes.txt": "drum\ncrate", "data.yaml": "train: a\nnames: [crate, drum]"}, "Make them agree"),
    ],
)
def test_conflicting_class_lists_raise(read_boxes, files, message):
    files = files | {"a/0.jpg": None, "a/0.txt": CRATE_ROW}
    with pytest.raises(YolonsaError, match=message):
        read_boxes({f"photos/{name}": content for name, content in files.items()})


def test_roboflow_export_uses_own_images_beside_another_export(read_boxes):
    files = {"site/data.yaml": "train: ../train/images\ntest: ../test/images\nnames: [crate, drum]"}
    for directory in ("train", "site/train"):
        files |= {f"{directory}/images/a.jpg": None, f"{directory}/labels/a.txt": CRATE_ROW}
    assert read_boxes(files, "site") == {"site/train/images/a.jpg": CRATE}
