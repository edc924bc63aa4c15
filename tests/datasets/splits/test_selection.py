import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yolonsa.datasets.analysis.duplicates import find_near_duplicates
from yolonsa.datasets.analysis.histograms import compute_mean_histograms
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.fingerprints import compute_fingerprint
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits import holdout, image_validation
from yolonsa.datasets.splits.selection import list_unpickable_images, load_image_lists, select_splits

pytestmark = pytest.mark.usefixtures("isolated_cache")
ALL_STREAMS = {"source", "labelled", "unlabelled"}
BOX = " 0.5 0.5 0.2 0.2\n"


@pytest.fixture
def select(tmp_path, write_image, write_file):
    """60 renders, a tenth of the rare class and every other one dark, and 10 bright photos a split."""
    for directory, count in {"sim/train": 60, "sim/val": 2, "real/train": 10, "real/val": 10}.items():
        for index in range(count):
            gain = 0.3 if directory == "sim/train" and index % 2 else 1
            image = write_image(tmp_path / directory / f"{index:02}.png", gain=gain)
            write_file(image.with_suffix(".txt"), f"{int(index < 6)}{BOX}")
    file = write_file(tmp_path / "data.yaml", "names: [common, rare]\ntrain: sim/train\nval: sim/val")
    return lambda streams=ALL_STREAMS, target="real", **keys: select_splits(
        load_data(str(file), str(tmp_path / target)), streams, **keys
    )


def get_stems(records):
    return {Path(record.image).stem for record in records}


@pytest.mark.parametrize("sampling", ["random", "stratified", "matched"])
def test_samples_are_seeded_nested_and_independent_of_other_streams(select, sampling):
    def source(samples, seed=0, streams=ALL_STREAMS):
        return get_stems(select(streams, samples=samples, sampling=sampling, seed=seed).streams["source"])

    assert len(source(10)) == 10
    assert source(10) < source(25) < source(59)
    assert source(10) == source(10, streams={"source"}) != source(10, seed=1)


@pytest.mark.parametrize("seed", range(3))
def test_stratified_keeps_class_ratios(select, seed):
    records = select(samples=20, sampling="stratified", seed=seed).streams["source"]
    assert sum(record.classes[0] for record in records) == 2


def test_matched_prefers_target_brightness(select):
    assert all(int(name) % 2 == 0 for name in get_stems(select(samples=12, sampling="matched").streams["source"]))


def test_shots_nest_and_other_labels_are_not_parsed(select, write_file, tmp_path):
    three, five = (get_stems(select(shots=shots).streams["labelled"]) for shots in (3, 5))
    assert len(three) == 3 and three < five
    others = {f"{index:02}" for index in range(10)} - three
    for name in others:
        write_file(tmp_path / f"real/train/{name}.txt", "not a label")
    splits = select(shots=3)
    assert get_stems(splits.streams["unlabelled"]) == others
    assert not any(record.labelled or len(record.boxes) for record in splits.streams["unlabelled"])
    assert len(select(shots=0).streams["unlabelled"]) == len(select({"unlabelled"}).streams["unlabelled"]) == 10


def test_truncated_and_overlapping_images_are_reported_and_excluded(select, write_file, tmp_path):
    truncated = tmp_path / "sim/train/07.png"
    write_file(truncated, truncated.read_bytes()[:-200])
    shutil.copy(tmp_path / "real/val/03.png", tmp_path / "real/train/05.png")
    splits = select()
    assert (len(splits.streams["source"]), len(splits.streams["labelled"]), len(splits.val["target"])) == (59, 9, 10)
    assert any(str(truncated) in note for note in splits.notes)
    assert any("train/05.png (as " in note and "val/03.png" in note for note in splits.notes)


def test_unlabelled_directory_has_no_holdout(select, write_image, tmp_path):
    for index in range(12):
        write_image(tmp_path / f"photos/{index}.jpg")
    splits = select(target="photos")
    assert (len(splits.streams["unlabelled"]), splits.streams["labelled"], splits.val["target"]) == (12, [], [])
    assert any("cannot be scored" in note for note in splits.notes)


@pytest.mark.parametrize("large", [False, True])
def test_holdout_keeps_near_duplicates_together(select, write_image, write_file, tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(holdout, "MAX_COMPARED", 40)
        monkeypatch.setattr(holdout, "_RUN_LENGTH", 10)
    for scene in range(20):
        for frame in range(3):
            image = write_image(tmp_path / f"photos/{scene:02}_{frame}.jpg", scene, gain=1 - frame / 10)
            if frame:
                write_file(image.with_suffix(".txt"), f"0{BOX}")
    splits = select(target="photos")
    val, train = get_stems(splits.val["target"]), get_stems(splits.streams["labelled"] + splits.streams["unlabelled"])
    assert (len(val), len(train)) == ((12, 42) if large else (8, 48))
    assert not {name[:2] for name in val} & {name[:2] for name in train}
    for label in (tmp_path / "photos").glob("*.txt"):
        write_file(label, f"1{BOX}")
    assert get_stems(select({"unlabelled"}, target="photos", seed=5).val["target"]) == val


def test_val_equal_to_train_is_replaced_by_holdout(select, write_file, tmp_path):
    file = write_file(tmp_path / "same.yaml", "names: [a, b]\ntrain: sim/train\nval: sim/train")
    splits = select_splits(load_data(str(file)), {"source"})
    assert (len(splits.streams["source"]), len(splits.val["source"])) == (48, 12)


def test_all_similar_frames_have_no_holdout(select, write_image, write_file, tmp_path):
    for frame in range(8):
        write_file(
            write_image(tmp_path / f"camera/{frame}.jpg", scene=1, gain=1 - frame / 20).with_suffix(".txt"), f"0{BOX}"
        )
    splits = select(target="camera")
    assert (len(splits.streams["labelled"]), splits.val["target"]) == (8, [])
    assert any("too alike" in note for note in splits.notes)


def test_image_lists_are_saved_and_dataset_is_unmodified(select, tmp_path, tmp_path_factory):
    def read_all_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    np.save(tmp_path / "sim/train/00.npy", np.ones(3))
    before, run = read_all_files(), tmp_path_factory.mktemp("run")
    splits = select(target="real/train", samples=7, sampling="matched")
    splits.save(run)
    assert (run / "images/source.txt").read_text().split() == [record.image for record in splits.streams["source"]]
    assert len((run / "images/target-val.txt").read_text().split()) == 2
    assert read_all_files() == before


def test_fingerprint_changes_with_labels_and_images(select, write_image, write_file, tmp_path):
    def get_fingerprint():
        return compute_fingerprint(select({"source"}).streams["source"])

    first = get_fingerprint()
    assert get_fingerprint() == first
    write_file(tmp_path / "sim/train/09.txt", "0 0.5 0.5 0.2 0.21")
    second = get_fingerprint()
    write_image(tmp_path / "sim/train/09.png", scene=1)
    assert len({first, second, get_fingerprint()}) == 3


def test_near_duplicates_are_found_beyond_max_count(write_image, tmp_path):
    train = [Record.create_unlabelled(str(write_image(tmp_path / f"train/{n:02}.png", n))) for n in range(50)]
    copy, other = write_image(tmp_path / "val/31.jpg", 31, (128, 96), 0.7), write_image(tmp_path / "val/40.jpg", 99)
    val = [Record.create_unlabelled(str(copy)), Record.create_unlabelled(str(other))]
    assert find_near_duplicates(train, val, max_count=8) == [(train[31].image, str(copy))]
    assert find_near_duplicates(val, train, max_count=100) == [(str(copy), train[31].image)]


def test_histograms_are_normalised(write_image, tmp_path):
    records = [Record.create_unlabelled(str(write_image(tmp_path / f"{gain}.png", gain=gain))) for gain in (0, 1)]
    shares = compute_mean_histograms(records, max_count=5)
    np.testing.assert_allclose(shares.sum(1), 1)
    np.testing.assert_allclose(shares[:, 0], [0.5] * 4, atol=0.01)


@pytest.mark.parametrize("is_source_large", [False, True])
def test_reencoded_copies_of_val_photos_leave_training_streams(select, tmp_path, monkeypatch, is_source_large):
    if is_source_large:
        monkeypatch.setattr(image_validation, "MAX_DECODED_SOURCE_COUNT", 10)
        monkeypatch.setattr(image_validation, "_MIN_RENDER_SIZE_SHARE", 0.1)
    photo = Image.open(tmp_path / "real/val/03.png")
    photo.save(tmp_path / "real/train/forwarded.jpg", quality=50)
    photo.resize((128, 96)).save(tmp_path / "sim/train/40.png")
    photo.paste((255, 255, 255), (20, 20, 28, 28))
    photo.save(tmp_path / "real/train/next_frame.jpg")
    splits = select()
    assert get_stems(splits.streams["unlabelled"]) == {"next_frame"}
    assert len(splits.streams["source"]) == 59 and "40" not in get_stems(splits.streams["source"])


@pytest.mark.parametrize("is_large", [False, True])
def test_labelling_more_photos_keeps_holdout(load_target, tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(holdout, "MAX_COMPARED", 40)
        monkeypatch.setattr(holdout, "_RUN_LENGTH", 20)

    def label_and_split(stems):
        splits = select_splits(load_target({f"photos/{stem}.txt": f"0{BOX}" for stem in stems}), {"labelled"})
        return get_stems(splits.streams["labelled"]), get_stems(splits.val["target"])

    stems = [f"{index:02}" for index in range(60)]
    load_target({f"photos/{stem}.jpg": None for stem in stems})
    train, val = label_and_split(stems[:25])
    pickable = set(stems) - {Path(image).stem for image in list_unpickable_images(load_target({}).target)}
    assert val and pickable and pickable.isdisjoint(train | val)
    assert label_and_split(pickable) == (train | pickable, val)
    final_train, final_val = label_and_split(stems)
    assert final_train == train | pickable and final_val > val and len(final_val) == 12


def test_fingerprint_ignores_modification_time_but_not_content(select, tmp_path):
    Image.open(tmp_path / "sim/train/00.png").save(bitmap := tmp_path / "a.bmp")
    records = [*select({"source"}).streams["source"], Record.create_unlabelled(str(bitmap))]
    expected = compute_fingerprint(records)
    for record in records:
        os.utime(record.image, (1, 1))
    assert compute_fingerprint(records) == expected
    content = bytearray(bitmap.read_bytes())
    content[len(content) // 2] ^= 1
    bitmap.write_bytes(content)
    assert compute_fingerprint(records) != expected


def test_legacy_lists_keep_stored_selection(load_target, tmp_path):
    files = {f"photos/{index}.jpg": None for index in range(10)}
    data = load_target(files | {f"photos/{index}.txt": f"0{BOX}" * (index < 2) for index in range(10)})
    images = data.target.list_images("train")
    lists = {"target-val": set(images[:3]), "labelled": set(images[4:])}
    splits = select_splits(data, {"labelled"}, legacy_lists=lists)
    splits.save(tmp_path / "run")
    assert load_image_lists(tmp_path / "run") == lists | {"source-val": set()}
