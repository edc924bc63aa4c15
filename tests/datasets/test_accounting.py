"""Every file under a dataset is used or reported, exactly once."""

import re
from collections import Counter
from random import Random

import pytest

from yolonsa import YolonsaError
from yolonsa.datasets.accounting import assign_file_roles
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits.selection import select_scored_records, select_splits

ROW = "0 0.5 0.5 0.5 0.5\n"
LAYOUTS = [
    ("{}", "{}"),
    ("{}", "labels/{}"),
    ("{}", "{}/labels"),
    ("images/{}", "labels/{}"),
    ("{}/images", "{}/labels"),
    ("JPEGImages/{}", "Annotations/{}"),
]
SPLITS = {
    "train": "train",
    "Valid": "val",
    "test": "test",
    "unlabelled": "train",
    "site/cam0": "train",
    "site/val": "val",
}
STRAY_FILES = {"clip.MP4": "video", "raw.dng": "unsupported image", "notes.txt": "unused label", "calib.bin": "other"}


def generate_dataset(rng, create_coco):
    """Return the files of a random layout, the role of each, and the left edge of each labelled image's box."""
    files, roles, left_edges = {}, {}, {}
    image_pattern, label_pattern = rng.choice(LAYOUTS)
    for directory in rng.sample(sorted(SPLITS), rng.randint(1, 4)):
        image_directory, label_directory = (pattern.format(directory) for pattern in (image_pattern, label_pattern))
        label_format, coco = rng.choice(["txt", "xml", "json", "coco"]), create_coco()
        for stem in map(str, range(rng.randint(1, 3))):  # the same names in every directory
            image = f"{image_directory}/{stem}.{rng.choice(['jpg', 'PNG'])}"
            files[image], roles[image] = None, SPLITS[directory]
            if rng.random() < 0.3:
                continue
            left = left_edges[image] = 1 + len(left_edges)
            box = f"<bndbox><xmin>{left + 1}</xmin><ymin>1</ymin><xmax>{left + 8}</xmax><ymax>9</ymax></bndbox>"
            coco["images"].append({"id": left, "file_name": image.rpartition("/")[2]})
            coco["annotations"].append({"image_id": left, "category_id": 1, "bbox": [left, 1, 8, 8]})
            label = (
                f"{image_directory}/all.json" if label_format == "coco" else f"{label_directory}/{stem}.{label_format}"
            )
            roles[label], files[label] = (
                "label",
                {
                    "txt": f"0 {(left + 4) / 64} 0.5 0.125 0.5",
                    "xml": f"<annotation><object><name>crate</name>{box}</object></annotation>",
                    "json": {"shapes": [{"label": "crate", "points": [[left, 1], [left + 8, 9]]}]},
                    "coco": coco,
                }[label_format],
            )
        for name in rng.sample(sorted(STRAY_FILES), rng.randint(0, 2)):
            path = f"{rng.choice([image_directory, label_directory, 'misc'])}/{name}"
            files[path], roles[path] = "no labels", STRAY_FILES[name]
            if roles[path] == "video":  # unreadable, so it has no frames
                roles[path] = "train" if path.startswith("misc/") else SPLITS[directory]
    return files, roles, left_edges


@pytest.mark.parametrize("seed", range(60))
def test_generated_layout_accounts_for_each_file_once(load_target, create_coco, tmp_path, seed):
    files, roles, left_edges = generate_dataset(Random(seed), create_coco)
    data, prefix = load_target({f"photos/{name}": content for name, content in files.items()}), f"{tmp_path}/photos/"
    records = [record for split in ("train", "val", "test") for record in data.target.read_split(split).records]
    assert Counter(record.image.removeprefix(prefix) for record in records) == Counter(
        name for name, content in files.items() if content is None
    )
    assert {
        record.image.removeprefix(prefix): round(64 * record.boxes.item(0)) for record in records if record.labelled
    } == left_edges
    assert {file.removeprefix(prefix): role for file, role in assign_file_roles(data.target).items()} == roles
    counts = re.findall(r"^Target: (\d+) ", "\n".join(select_splits(data, {"unlabelled"}).notes), re.MULTILINE)
    assert sum(map(int, counts)) == sum(role not in ("train", "val", "label") for role in roles.values())


def test_val_directory_without_train_is_not_trained_on(load_target):
    files = {"photos/a.jpg": None, "photos/val/b.jpg": None, "photos/val/b.txt": ROW}
    splits = select_splits(load_target(files), {"labelled", "unlabelled"})
    assert [len(records) for records in (*splits.streams.values(), splits.val["target"])] == [0, 1, 1]


def test_directories_that_data_file_omits_are_counted(load_target):
    files = {f"photos/images/{split}/0.jpg": None for split in ("train", "dev")}
    files |= {"photos/labels/dev/0.txt": ROW, "photos/data.yaml": "train: images/train\nnames: [crate]"}
    notes = select_splits(load_target(files), {"labelled"}).notes
    assert [note.split(",")[0] for note in notes if note.startswith("Target:")] == [
        "Target: 1 images are in no split",
        "Target: 1 label or text files belong to no image of a split",
    ]


def test_masks_are_not_photos(load_target):
    files = {"photos/images/a.jpg": None, "photos/masks/a.png": None, "photos/mask/b.png": None}
    assert [image[-5:] for image in load_target(files).target.list_images("train")] == ["a.jpg", "b.png"]


def test_working_directory_as_target_excludes_source_and_outputs(write_tree, tmp_path):
    write_tree(
        {"a.jpg": None, "sim/train/0.jpg": None, "sim/train/0.txt": ROW, "sim.yaml": "train: sim/train\nnames: [x]"}
    )
    write_tree({"runs/train/config.yaml": "stage_keys: [a]", "runs/train/pictures/views.jpg": None})
    write_tree({"runs/predict/detections.jsonl": '{"file": "a.jpg"}', "runs/predict/a.jpg": None})
    splits = select_splits(load_data(str(tmp_path / "sim.yaml"), str(tmp_path)), {"source", "unlabelled"})
    assert [record.image for record in splits.streams["unlabelled"]] == [str(tmp_path / "a.jpg")]
    assert any("2 directories are skipped" in note for note in splits.notes)


@pytest.mark.parametrize(
    ("path", "split", "image_count"),
    [
        ("photos/val", None, 10),
        ("photos/val", "val", 2),
        ("photos", None, 10),
        ("photos", "test", 3),
        ("photos", "train", 4),
    ],
)
def test_scored_records_follow_split(load_target, path, split, image_count):
    stems = [
        f"photos/{name}/{index}" for name, count in {"train": 4, "val": 10, "test": 3}.items() for index in range(count)
    ]
    data = load_target({f"{stem}.jpg": None for stem in stems} | {f"{stem}.txt": ROW for stem in stems}, path)
    assert len(select_scored_records(data, split).val["target"]) == image_count


def test_test_split_is_not_trained_on_and_must_exist_to_be_scored(load_target):
    files = {"photos/a.jpg": None, "photos/later/b.jpg": None, "photos/data.yaml": "train: .\ntest: later\nnames: [x]"}
    assert len(select_splits(load_target(files), {"unlabelled"}).streams["unlabelled"]) == 1
    with pytest.raises(YolonsaError, match="split=test needs test:"):
        select_scored_records(load_target({"other/a.jpg": None}, "other"), "test")
