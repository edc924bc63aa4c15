"""The frames that are sampled from one video."""

import os
import shutil
import struct
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.video import decoding, frame_cache
from yolonsa.datasets.video.decoding import VideoIndex, iterate_frames
from yolonsa.datasets.video.frame_cache import load_clip
from yolonsa.datasets.video.frame_names import parse_frame_id
from yolonsa.datasets.video.sampling import assign_candidate_windows

pytestmark = pytest.mark.usefixtures("isolated_cache")


def draw_background(seed=0, size=(320, 180)):
    return cv2.resize(np.random.default_rng(seed).integers(60, 160, (9, 16, 3), np.uint8), size)


def list_frame_indices(video):
    return [parse_frame_id(frame).frame_index for frame in load_clip(str(video)).frames]


@pytest.mark.parametrize(("seconds", "window_count"), [(0.1, 1), (10, 20), (100, 80), (3600, 480), (86_400, 500)])
def test_windows_span_the_video_and_their_count_is_bounded(seconds, window_count):
    frame_count = round(30 * seconds)
    windows = assign_candidate_windows(VideoIndex(frame_count, seconds, False, True))
    assert set(windows.values()) == set(range(window_count)) and len(windows) == 2 * window_count
    assert max(windows) >= frame_count - frame_count / window_count


def test_static_camera_keeps_only_frames_in_which_a_small_object_moved(write_video, tmp_path):
    rng, background = np.random.default_rng(0), draw_background(size=(322, 182))
    frames = []
    for index in range(24):
        left, top = rng.integers(0, 3, 2)  # camera shake
        frame = background[top : top + 180, left : left + 320] + rng.integers(0, 8, (180, 320, 1), np.uint8)
        if 10 <= index < 14:
            frame[100:110, 20 * index : 20 * index + 8] = (255, 200, 0)
        frames.append(frame)
    assert list_frame_indices(write_video(tmp_path / "a.mp4", frames)) == [0, 10, 11, 12, 13]


def test_blank_frames_and_revisited_scenes_are_dropped_but_dark_scenes_are_kept(write_video, tmp_path):
    first, second = draw_background(0), draw_background(1)
    frames = [0 * first, first, second, first, first // 6, second // 6, second]
    assert list_frame_indices(write_video(tmp_path / "a.avi", frames, codec="MJPG")) == [1, 2, 4, 5]


def test_window_keeps_its_most_novel_candidate(write_video, tmp_path):
    scenes = [draw_background(seed) for seed in (0, 0, 0, 1, 2, 1)]
    assert list_frame_indices(write_video(tmp_path / "a.avi", scenes, fps=4, codec="MJPG")) == [0, 3, 4]


@pytest.mark.parametrize(("matrix", "turn_count"), [((0, 1, -1, 0), -1), ((-1, 0, 0, -1), 2), ((0, -1, 1, 0), 1)])
def test_rotated_phone_video_is_upright(write_video, tmp_path, matrix, turn_count):
    content = write_video(tmp_path / "stored.mov", [stored := draw_background()]).read_bytes()
    offset, (a, b, c, d) = content.index(b"tkhd") + 44, (value << 16 for value in matrix)
    (tmp_path / "a.MOV").write_bytes(content[:offset] + struct.pack(">5i", a, b, 0, c, d) + content[offset + 20 :])
    [frame] = load_clip(str(tmp_path / "a.MOV")).frames
    assert np.abs(read_image(frame).astype(int) - np.rot90(stored, turn_count)).mean() < 6


def test_seeking_returns_the_frames_of_sequential_decoding(write_video, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_MIN_SEEK_FRAMES", 5)
    video, indices = str(write_video(tmp_path / "a.mp4", frame_count=60, fps=30)), [0, 17, 18, 41, 59]
    sought, sequential = (dict(iterate_frames(video, indices, is_seekable)) for is_seekable in (True, False))
    assert list(sought) == indices and all((sought[index] == sequential[index]).all() for index in indices)


def test_cache_is_reused_and_rebuilt_with_the_same_bytes(write_video, tmp_path, monkeypatch):
    video = str(write_video(tmp_path / "é %03d.mp4"))
    contents = {frame: Path(frame).read_bytes() for frame in load_clip(video).frames}
    first, second, *_ = contents
    for damage in (
        lambda: shutil.rmtree(os.environ["YOLONSA_CACHE"]),
        Path(first).unlink,
        lambda: os.truncate(second, 9),
    ):
        damage()
        assert {frame: Path(frame).read_bytes() for frame in load_clip(video).frames} == contents
    monkeypatch.delattr(frame_cache, "read_video_index")
    os.utime(video, (0, 0))
    assert load_clip(video).frames == list(contents) and len(contents) == 8 and os.listdir(tmp_path) == ["é %03d.mp4"]


def test_replaced_video_has_other_frames(write_video, tmp_path):
    old_frames, new_frames = (load_clip(str(write_video(tmp_path / "a.mp4", seed=seed))).frames for seed in (0, 1))
    assert set(old_frames).isdisjoint(new_frames)


def test_truncated_video_is_named_and_its_start_is_sampled(write_video, tmp_path):
    video = write_video(tmp_path / "a.avi", frame_count=40, codec="MJPG")
    os.truncate(video, video.stat().st_size // 2)
    for clip in (load_clip(str(video)), load_clip(str(video))):
        assert 10 < len(clip.frames) <= 20 and clip.problem.startswith(f"{video} is truncated")


def test_unusable_videos_are_named(write_video, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "unfinished.mp4").write_bytes(write_video(tmp_path / "a.mp4").read_bytes()[:2000])
    write_video(tmp_path / "black.mp4", [np.zeros((64, 96, 3), np.uint8)] * 3)
    causes = {"empty": "no decodable", "unfinished": "no decodable", "black": "blank", "deleted": "cannot be read"}
    for stem, cause in (causes | ({"latin\udce9": "not UTF-8"} if sys.platform == "linux" else {})).items():
        clip = load_clip(video := str(tmp_path / f"{stem}.mp4"))
        assert not clip.frames and clip.problem.startswith(video) and cause in clip.problem


def test_memory_holds_a_few_frames(write_video, tmp_path):
    frames = [draw_background(seed, (640, 360)) for seed in range(40)]
    video = str(write_video(tmp_path / "a.avi", frames, codec="MJPG"))
    tracemalloc.start()
    frame_count, (_, peak_bytes) = len(load_clip(video).frames), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert frame_count > 30 and peak_bytes < 10 * frames[0].nbytes
