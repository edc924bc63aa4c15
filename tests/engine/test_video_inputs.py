"""`train`, `check` and `label` on videos."""

import json
import os
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import yolonsa
from yolonsa import YolonsaError, cli
from yolonsa.datasets.analysis.duplicates import DUPLICATE_THRESHOLD, compute_signatures
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits.selection import load_image_lists, select_splits
from yolonsa.datasets.video import sampling
from yolonsa.datasets.video.frame_names import parse_clip_id

ROW = "0 0.5 0.5 0.2 0.2\n"


@pytest.fixture
def videos(write_video, tmp_path, monkeypatch):
    """A directory of five videos of 8 scenes, in an empty working directory with its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    for index in range(5):
        write_video(tmp_path / f"site/cam{index % 2}/{index // 2}.mp4", seed=index)
    return tmp_path / "site"


def correct_labels(result, images):
    for image in images:
        (result.folder / "labels" / image.relative_to(result.folder / "images")).with_suffix(".txt").write_text(ROW)


def select_names(target):
    splits = select_splits(load_data(None, str(target), names=["red", "blé"]), {"labelled", "unlabelled"})
    record_lists = splits.streams | {"val": splits.val["target"]}
    return {name: {Path(record.image).name for record in records} for name, records in record_lists.items()}


def test_resume_after_a_cleared_cache_is_exact_and_the_dataset_is_unchanged(
    short_run_keys, videos, stub_report, snapshot_directory, hash_weights, monkeypatch, interrupt_training
):
    Path("scheme.yaml").write_text("stages: [{name: real, streams: {source: 1, unlabelled: 1}, steps: 1}]")
    snapshot, keys = snapshot_directory(videos), short_run_keys | {"target": videos, "scheme": "scheme.yaml"}
    expected = yolonsa.train(**keys).folder
    interrupt_training(keys | {"name": "interrupted", "save_seconds": 0})
    shutil.rmtree(os.environ["YOLONSA_CACHE"])
    resumed = yolonsa.train(resume="runs/interrupted").folder
    assert hash_weights(resumed / "weights/best.pt") == hash_weights(expected / "weights/best.pt")
    assert len(load_image_lists(resumed)["unlabelled"]) == 40 and snapshot_directory(videos) == snapshot


def test_results_are_not_written_among_videos(short_run_keys, videos):
    for verb, keys in (
        (yolonsa.train, short_run_keys | {"scheme": "nsa"}),
        (yolonsa.check, {"data": short_run_keys["data"]}),
    ):
        with pytest.raises(YolonsaError, match="would be written among"):
            verb(**keys, target=videos, project=videos / "cam0/runs")


def test_check_counts_the_frames_of_a_video_in_the_working_directory(short_run_keys, videos):
    shutil.copy(videos / "cam0/0.mp4", "site.mp4")
    assert yolonsa.check(data=short_run_keys["data"], target="site.mp4").domains["target"].train.images == 8


def test_corrected_frames_return_to_training_with_the_same_val(
    short_run_keys, block_weights, videos, stub_report, capsys, monkeypatch
):
    first = yolonsa.label(model=block_weights, source=videos, pick=40)
    correct_labels(first, sorted(first.picked)[::2])
    before = select_names(first.folder / "pick.yaml")
    assert len(before["val"]) == 4 and len(before["labelled"]) == len(before["unlabelled"]) == 16
    assert len(set(map(parse_clip_id, before["val"])) - set(map(parse_clip_id, before["unlabelled"]))) == 1

    Path("scheme.yaml").write_text("stages: [{name: all, streams: {labelled: 1, unlabelled: 1}, steps: 1}]")
    overrides = ["scheme=scheme.yaml", "steps=1", "batch=2", "device=cpu"]
    assert cli.main([*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:], *overrides]) == 0
    monkeypatch.setenv("YOLONSA_CACHE", str(videos.parent / "other cache"))
    second = yolonsa.label(model="runs/train/weights/best.pt", source=videos, pick=3)
    correct_labels(second, second.picked)
    corrected = {image.name for image in second.picked}
    expected = before | {"labelled": before["labelled"] | corrected, "unlabelled": before["unlabelled"] - corrected}
    assert select_names(second.folder / "pick.yaml") == expected and second.images == 16 and len(corrected) == 3

    # Corrections outlive a change of the sampling rule.
    monkeypatch.setattr(sampling, "MAX_FRAME_COUNT", 2)
    shutil.rmtree(os.environ["YOLONSA_CACHE"])
    resampled = select_names(second.folder / "pick.yaml")
    assert resampled["labelled"] | resampled["val"] == expected["labelled"] | expected["val"]


def test_label_of_one_video_picks_from_that_video_alone(block_weights, videos):
    result = yolonsa.label(model=block_weights, source=videos / "cam0/0.mp4", pick=2)
    correct_labels(result, result.picked)
    names = select_names(result.folder / "pick.yaml")
    assert names["labelled"] == {image.name for image in result.picked} and len(names["unlabelled"]) == 6
    assert json.loads((result.folder / "originals.json").read_text())["originals"] == {}


def test_pick_takes_several_frames_of_a_static_camera(block_weights, videos, write_video):
    frames = [
        cv2.resize(np.random.default_rng(0).integers(60, 180, (9, 16, 3), np.uint8), (320, 180)) for _ in range(6)
    ]
    for index, frame in enumerate(frames):
        frame[80:100, 50 * index : 50 * index + 20] = (230, 30, 30)
    result = yolonsa.label(model=block_weights, source=write_video(videos / "static.mp4", frames), pick=4)
    signatures = compute_signatures(list(map(str, result.picked)))
    assert len(result.picked) == 4 and (signatures @ signatures.T).min() > DUPLICATE_THRESHOLD


def test_labelled_copies_are_split_by_clip_and_damaged_videos_are_named(block_weights, videos):
    (videos / "empty.mp4").touch()
    result = yolonsa.label(model=block_weights, source=videos)
    correct_labels(result, result.folder.glob("images/cam*/*.jpg"))
    names = select_names(result.data)
    assert (len(names["labelled"]), len(names["val"]), len(set(map(parse_clip_id, names["val"])))) == (32, 8, 1)
    assert [message.split(" has ")[0] for message in result.skipped] == [str(videos / "empty.mp4")]
    with pytest.raises(YolonsaError, match="no decodable frame"):
        yolonsa.label(model=block_weights, source=videos / "empty.mp4")
