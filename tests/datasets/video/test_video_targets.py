"""Videos in the splits of a target."""

import shutil
from pathlib import Path

import pytest

from yolonsa import YolonsaError
from yolonsa.datasets.accounting import assign_file_roles
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits import holdout
from yolonsa.datasets.splits.selection import list_unpickable_images, select_splits
from yolonsa.datasets.video.frame_cache import load_clip
from yolonsa.datasets.video.frame_names import parse_clip_id

ROW = "0 0.5 0.5 0.5 0.5\n"
STREAMS = {"labelled", "unlabelled"}


@pytest.fixture
def write_clips(write_video, tmp_path, isolated_cache):
    """Write a video of 8 scenes for each name under tmp_path/photos, and return the frames of each."""
    return lambda *names: [
        load_clip(str(write_video(tmp_path / "photos" / name, seed=seed))).frames for seed, name in enumerate(names)
    ]


def copy_with_labels(frames, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for frame in frames:
        Path(shutil.copy(frame, directory)).with_suffix(".txt").write_text(ROW)


def list_names(records):
    return sorted(Path(record.image).name for record in records)


def test_directory_mixes_videos_and_photos_and_accounts_for_each_file(write_clips, load_target, tmp_path):
    first, second, *_ = write_clips("cam0/0001.mp4", "cam1/0001.MP4", "val/b.mov", "test/c.mkv")
    shutil.copy(tmp_path / "photos/cam0/0001.mp4", tmp_path / "photos/copy.mp4")
    data = load_target({"photos/a.jpg": None, "photos/empty.mp4": ""})
    splits = select_splits(data, STREAMS)
    assert [record.image for record in splits.streams["unlabelled"]] == [f"{tmp_path}/photos/a.jpg", *first, *second]
    assert {
        file.removeprefix(f"{tmp_path}/photos/"): role for file, role in assign_file_roles(data.target).items()
    } == (
        dict.fromkeys(["a.jpg", "cam0/0001.mp4", "cam1/0001.MP4", "copy.mp4", "empty.mp4"], "train")
        | {"val/b.mov": "val", "test/c.mkv": "test"}
    )
    notes = "\n".join(splits.notes)
    assert "Target train: 16 of the 16 frames of 2 videos are sampled." in notes
    assert "empty.mp4 has no decodable frame" in notes and "1 test images or videos" in notes


def test_one_video_is_a_target_without_its_siblings(write_clips, load_target):
    frames, _ = write_clips("a.mp4", "b.mp4")
    splits = select_splits(load_target({"photos/a.jpg": None}, "photos/a.mp4"), STREAMS)
    assert [record.image for record in splits.streams["unlabelled"]] == frames
    assert not splits.videos and not any(note.startswith("Target:") for note in splits.notes)


@pytest.mark.parametrize("path", ["photos", "photos/a.mp4"])
def test_target_without_a_decodable_frame_is_refused(load_target, path):
    with pytest.raises(YolonsaError, match=r"no usable training image: .*a\.mp4 has no decodable frame"):
        select_splits(load_target({"photos/a.mp4": "text"}, path), STREAMS)


def test_source_reports_or_refuses_videos(write_clips, write_tree, tmp_path):
    write_clips("a.mp4")
    write_tree({"photos/0.jpg": None, "photos/0.txt": ROW, "a.yaml": "train: photos\nnames: [x]"})
    splits = select_splits(load_data(str(tmp_path / "a.yaml")), {"source"})
    assert len(splits.streams["source"]) == 1 and "Source: 1 videos are not read" in "\n".join(splits.notes)
    write_tree({"a.yaml": "train: photos/a.mp4\nnames: [x]"})
    with pytest.raises(YolonsaError, match="is a video, which has no labels"):
        select_splits(load_data(str(tmp_path / "a.yaml")), {"source"})


@pytest.mark.parametrize("max_compared", [4000, 20])
def test_holdout_takes_whole_clips_wherever_the_frames_lie(
    write_clips, load_target, tmp_path, monkeypatch, max_compared
):
    monkeypatch.setattr(holdout, "MAX_COMPARED", max_compared)
    clips = write_clips(*(f"{index}.mp4" for index in range(5)))
    copy_with_labels([frame for frames in clips for frame in frames[::2]], tmp_path / "photos/labelled")
    splits = select_splits(load_target({}), STREAMS)
    val_clips = {parse_clip_id(record.image) for record in splits.val["target"]}
    train = splits.streams["labelled"] + splits.streams["unlabelled"]
    assert (len(splits.val["target"]), len(val_clips), len(splits.streams["labelled"]), len(train)) == (4, 1, 16, 32)
    assert val_clips.isdisjoint(parse_clip_id(record.image) for record in train)
    moved = shutil.move(tmp_path / "photos", tmp_path / "moved/site")
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "other cache"))
    assert list_names(select_splits(load_target({}, moved), STREAMS).val["target"]) == list_names(splits.val["target"])


@pytest.mark.parametrize("split", ["val", "test"])
def test_clip_with_a_scored_frame_is_neither_trained_on_nor_picked(write_clips, load_target, tmp_path, split):
    first, second = write_clips("a.mp4", "b.mp4")
    copy_with_labels(first[:1], tmp_path / "photos" / split)
    data = load_target({})
    assert [record.image for record in select_splits(data, STREAMS).streams["unlabelled"]] == second
    assert list_unpickable_images(data.target).intersection(first + second) == set(first)
    copy_with_labels(second[:1], tmp_path / "photos" / split)
    with pytest.raises(YolonsaError, match=f"is from a video that has frames in {split}"):
        select_splits(load_target({}), STREAMS)
