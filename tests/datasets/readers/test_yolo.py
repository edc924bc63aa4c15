import os

import numpy as np
import pytest

from yolonsa import YolonsaError
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.io.text import MAX_LABEL_BYTES


@pytest.fixture
def load_source(tmp_path, write_image, write_file):
    def write(labels, train="images/train"):
        write_image(tmp_path / "images/train/café 1.JPG")
        write_file(tmp_path / "labels/train/café 1.txt", labels)
        return load_data(str(write_file(tmp_path / "data.yaml", f"train: {train}\nnames: [helmet, vest]"))).source

    return write


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.4 0.2 0.4",
        "\ufeff1.0\t0.5\t0.4  .2 4e-1 \r\n\r\n",
        "1 0.5 0.4 0.2 0.4 0.93\n",
        "1 0.4 0.2 0.6 0.3 0.5 0.6\n",
        "1 0.4 0.2 0.6 0.2 0.6 0.6 0.4 0.6 0.99\n",
        "1 0.5 0.4 0.2 0.4\n1 0.5 0.4 0.2 0.4\n0 0.5 0.5 0 0.1\n",
    ],
)
def test_equivalent_rows_give_same_box(load_source, text):
    (record,) = load_source(text).read_split("train").records
    assert record.classes.tolist() == [1]
    np.testing.assert_allclose(record.boxes, [[0.4, 0.2, 0.6, 0.6]], atol=1e-6)


def test_overhanging_boxes_are_clipped_and_counted(load_source):
    split = load_source("0 0.98 0.5 0.1 0.2\n1 0.5 0.5 1.02 1").read_split("train")
    np.testing.assert_allclose(split.records[0].boxes, [[0.93, 0.4, 1, 0.6], [0, 0, 1, 1]], atol=1e-6)
    assert split.notes == {"boxes clipped to the image": 2}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 32 24 10 10", "look like pixels"),
        ("0 nan 0.5 0.1 0.1", "NaN"),
        ("2 0.5 0.5 0.1 0.1", "class id 2"),
        ("-1 0.5 0.5 0.1 0.1", "class id -1"),
        ("0.5 0.5 0.5 0.1 0.1", "class id 0.5"),
        ("0 0.5 0.5 0.1", "needs 5 numbers"),
        ("0 0,5 0,5 0,1 0,1", "numbers between spaces"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
    ],
)
def test_invalid_row_error_names_file_and_line(load_source, row, cause):
    domain, problems = load_source(f"0 0.5 0.5 0.2 0.2\n\n{row}\n{row}"), []
    with pytest.raises(YolonsaError, match=rf"café 1\.txt:3: .*{cause}"):
        domain.read_split("train")
    assert len(domain.read_split("train", problems=problems).records[0].boxes) == 1
    assert [problem.split(":")[1] for problem in problems] == ["3", "4"]


def test_empty_file_is_background_and_missing_file_is_unlabelled(load_source, write_image, tmp_path):
    write_image(tmp_path / "images/train/other.png")
    split = load_source("").read_split("train")
    assert [(record.labelled, len(record.boxes)) for record in split.records] == [(True, 0), (False, 0)]
    assert split.notes == {"images have no labels": 1}


def test_unmatched_label_files_raise(load_source, write_image, write_file, tmp_path):
    for index in range(4):
        write_image(tmp_path / f"images/train/{index}.png")
        write_file(tmp_path / f"labels/train/frame_{index}.txt", "")
    with pytest.raises(YolonsaError, match=r"Only 1 of 5 images .*frame_0\.txt, match no image"):
        load_source("").read_split("train")


@pytest.mark.parametrize(
    "line",
    [
        "./images/train/café 1.JPG",
        "C:\\data\\site\\images\\train\\café 1.JPG",
        '"/home/elsewhere/images/train/CAFE\u0301 1.jpg"',
        "café 1.png",
    ],
)
def test_image_list_resolves_foreign_paths(load_source, write_file, tmp_path, line):
    write_file(tmp_path / "train.txt", f"\ufeff{line}\r\n\r\n")
    (record,) = load_source("0 0.5 0.5 0.2 0.2", train="train.txt").read_split("train").labelled
    assert record.image == str(tmp_path / "images/train/café 1.JPG")


def test_missing_listed_image_raises(load_source, write_file, tmp_path):
    write_file(tmp_path / "train.txt", "images/train/café 1.JPG\nimages/train/gone.jpg")
    with pytest.raises(YolonsaError, match=r"train\.txt:2: cannot find the image images/train/gone\.jpg"):
        load_source("", train="train.txt").read_split("train")


def test_box_count_and_file_size_limits(load_source, tmp_path):
    domain = load_source("0 0.5 0.5 0.2 0.2\n" * 5001)
    with pytest.raises(YolonsaError, match="over the limit of 5,000"):
        domain.read_split("train")
    os.truncate(tmp_path / "labels/train/café 1.txt", MAX_LABEL_BYTES + 1)
    with pytest.raises(YolonsaError, match="over the limit of 16 MiB"):
        domain.read_split("train")
