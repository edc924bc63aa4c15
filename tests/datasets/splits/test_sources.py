"""A `source:` list of datasets in different formats."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import yolonsa
from yolonsa import YolonsaError
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.fingerprints import compute_fingerprint
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.splits.selection import select_scored_records, select_splits

BLENDER = {"format": "coco", "path": "blender", "train": "train.json", "val": "val.json", "classes": {"box": "crate"}}
UNITY = {"path": "unity"}


@pytest.fixture
def write_data_file(write_tree, create_coco, tmp_path):
    """Write 12 + 2 YOLO images of drums and crates, and 4 + 3 COCO images of crates. Return a data file's writer."""
    stems = [f"unity/{split}/{index}" for split, count in (("train", 12), ("val", 2)) for index in range(count)]
    write_tree({f"{stem}.jpg": None for stem in stems} | {"unity/classes.txt": "drum\ncrate\n"})
    write_tree({f"{stem}.txt": "0 0.5 0.5 0.5 0.5\n1 0.2 0.2 0.1 0.1\n" for stem in stems})
    for split, count in (("train", 4), ("val", 3)):
        names = [f"{split}/{index}.jpg" for index in range(count)]
        write_tree({f"blender/{name}": None for name in names})
        write_tree({f"blender/{split}.json": create_coco(*names, categories=[(1, "box")])})

    def write(*sources, **keys):
        write_tree({"data.yaml": yaml.safe_dump({"names": ["crate", "drum"], "source": list(sources)} | keys)})
        return str(tmp_path / "data.yaml")

    return write


def select_source(data_file, **keys):
    return select_splits(load_data(data_file), {"source"}, **keys).streams["source"]


def count_by_dataset(records):
    return Counter(Path(record.image).parts[-3] for record in records)


def test_each_source_keeps_its_own_classes_and_val(write_data_file):
    data = load_data(write_data_file(UNITY, BLENDER))
    splits = select_splits(data, {"source"})
    for records, counts in ((splits.streams["source"], (12, 4)), (splits.val["source"], (2, 3))):
        assert [record.classes.tolist() for record in records] == [[1, 0]] * counts[0] + [[0]] * counts[1]
        masks = [None if record.annotated is None else record.annotated.tolist() for record in records]
        assert masks == [None] * counts[0] + [[True, False]] * counts[1]
    notes = "\n".join(splits.notes)
    assert "Source 2 train: 4 images are not annotated for drum" in notes and "in no split" not in notes
    assert "12 training images, 75.0% of the source's draws" in notes
    for split, image_count in ((None, 5), ("train", 16)):
        assert len(select_scored_records(data, split).val["source"]) == image_count


def test_list_of_one_source_equals_the_mapping(write_data_file):
    expected = compute_fingerprint(select_source(write_data_file(source=UNITY), samples=5))
    assert compute_fingerprint(select_source(write_data_file(UNITY | {"weight": 3}), samples=5)) == expected


def test_fingerprint_follows_the_ratio_of_the_weights(write_data_file):
    fingerprints = [
        compute_fingerprint(select_source(write_data_file(UNITY | {"weight": first}, BLENDER | {"weight": second})))
        for first, second in ((1, 1), (2, 2), (1, 3), (0.1, 0.3), (3, 1))
    ]
    assert [fingerprints.index(fingerprint) for fingerprint in fingerprints] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(("weight", "samples", "expected_share"), [(1, None, 0.25), (3, None, 0.5), (9, 12, 0.75)])
def test_batches_follow_the_weights_and_reach_every_image(write_data_file, weight, samples, expected_share):
    records = select_source(write_data_file(UNITY, BLENDER | {"weight": weight}), samples=samples)
    with closing(ImageCache(1)) as cache:
        loader = BatchLoader({"source": records}, {"source": len(records)}, 32, (32, 32), cache)
        batches = [loader.get_batch(step) for step in range(6)]
    for batch in batches:  # one epoch each
        assert (batch.boxes.objects.sum(1) == 1).float().mean() == expected_share
    assert len({image.numpy().tobytes() for batch in batches for image in batch.images}) == len(records)


@pytest.mark.parametrize("sampling", ["random", "stratified"])
def test_samples_nest_and_follow_the_shares(write_data_file, sampling):
    data_file = write_data_file(UNITY, BLENDER)
    samples = [select_source(data_file, samples=count, sampling=sampling) for count in (2, 8, 12)]
    assert [count_by_dataset(records)["blender"] for records in samples] == [1, 2, 3]
    small, medium, large = ({record.image for record in records} for records in samples)
    assert small < medium < large and len(large) == 12
    weighted = select_source(write_data_file(UNITY, BLENDER | {"weight": 3}), samples=6, sampling=sampling)
    assert count_by_dataset(weighted) == {"unity": 3, "blender": 3}


def test_copy_of_another_sources_val_image_is_not_trained_on(write_data_file, tmp_path):
    data_file = write_data_file(UNITY, BLENDER)
    (tmp_path / "unity/train/0.jpg").write_bytes((tmp_path / "blender/val/0.jpg").read_bytes())
    assert count_by_dataset(select_source(data_file)) == {"unity": 11, "blender": 4}


def test_source_of_negatives_needs_background_true_and_another_source(write_data_file, write_tree):
    write_tree({"empty/train/0.jpg": None, "empty/train/0.txt": ""})
    negatives = {"path": "empty", "background": True}
    assert count_by_dataset(select_source(write_data_file(UNITY, negatives))) == {"unity": 12, "empty": 1}
    for sources in ([UNITY, {"path": "empty"}], [negatives]):
        with pytest.raises(YolonsaError, match="train split has no box"):
            select_source(write_data_file(*sources))


def test_target_directory_excludes_every_source(write_data_file, write_tree, tmp_path):
    write_tree({"site/a.jpg": None})
    data_file = Path(write_data_file(UNITY, BLENDER)).rename(tmp_path / "sim.yaml")
    assert load_data(str(data_file), str(tmp_path)).target.list_images("train") == [str(tmp_path / "site/a.jpg")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (BLENDER | {"weight": 0}, "source 2: weight=0"),
        (BLENDER | {"weight": "2,5"}, "source 2: weight=2,5"),
        (BLENDER | {"wieght": 2}, "source 2: .*Did you mean 'weight'"),
        (BLENDER | {"classes": {"box": "cart"}}, "source 2's classes"),
        ("blender", "source 2 should be a mapping"),
        ({"path": "unity/train"}, r"0\.jpg is in both source 1 and source 2"),
    ],
)
def test_invalid_entry_is_named(write_data_file, second, message):
    with pytest.raises(YolonsaError, match=message):
        select_source(write_data_file(UNITY, second))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: {path: unity}\nsource: {path: blender}", "source: is given twice"),
        ("source:\n  - path: unity\n    path: blender", "line 4 repeats path:"),
        ("source:\n  path: unity\n  path: blender", "line 4 repeats path:"),
    ],
)
def test_repeated_key_does_not_drop_a_source(write_file, tmp_path, text, message):
    with pytest.raises(YolonsaError, match=message):
        load_data(str(write_file(tmp_path / "data.yaml", f"names: [crate]\n{text}")))


def test_target_takes_no_weight_and_no_list(write_data_file):
    with pytest.raises(YolonsaError, match="Remove it from target"):
        load_data(write_data_file(UNITY, target=BLENDER | {"weight": 2}))
    with pytest.raises(YolonsaError, match="lists 2 sources"):
        load_data(None, write_data_file(UNITY, BLENDER), names=["crate"])


def test_check_covers_every_source(write_data_file, write_tree, tmp_path):
    data_file = write_data_file(BLENDER | {"weight": 3}, UNITY)
    write_tree({"unity/train/0.txt": "0 0.5 0.5 0.5\n1 0.2 0.2 0.1 0.1\n", "unity/train/notes.pdf": ""})
    result = yolonsa.check(data=data_file, project=tmp_path / "runs")
    source = result.domains["source"]
    assert (source.train.images, source.val.images, source.train.boxes) == (16, 5, {"crate": 16, "drum": 11})
    assert [problem.split(": ")[0] for problem in result.problems] == [f"{tmp_path}/unity/train/0.txt:1"]
    notes = "\n".join(source.notes)
    assert "4 training images, 50.0% of the source's draws" in notes and "Source 2: 1 other files" in notes
