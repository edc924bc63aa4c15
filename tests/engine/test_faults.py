"""An interrupted run resumes to the weights of an uninterrupted one."""

import json
import random
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

import yolonsa
from yolonsa import YolonsaError

pytestmark = pytest.mark.usefixtures("stub_report")

SCHEME = """
stages:
  - {name: virtual, streams: {source: 1}, steps: 1}
  - {name: real, streams: {labelled: 1}, steps: 1, freeze: head}
  - {name: both, streams: {source: 1, unlabelled: 1}, views: [light, heavy], steps: 1}
"""
LABELLER_SCHEME = """
stages:
  - {name: labeller, trains: labeller, streams: {source: 1, unlabelled: 1}, steps: 1, foundation_views: 16}
  - {name: adapt, streams: {unlabelled: 1}, labels: both, steps: 1}
"""
KILL_AFTER_DELAY = """
import threading
at_step({stage!r}, {step}, lambda _: threading.Timer({delay}, os.kill, (os.getpid(), 9)).start())
"""
KILL_BEFORE_EACH_SAVE = """
def audit(event, arguments):
    if event == "os.rename" and str(arguments[1]).startswith({project!r}):
        with open({saved_paths_file!r}, "a+", buffering=1) as saved_paths:
            saved_paths.seek(0)
            if str(arguments[1]) not in saved_paths.read().splitlines():
                print(arguments[1], file=saved_paths)
                os.kill(os.getpid(), 9)
sys.addaudithook(audit)
"""
LIMIT_FILE_SIZE = """
import resource
at_step("real", 1, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
"""
DISABLE_SLEEP = """
import time
time.sleep = lambda seconds: None
"""


@pytest.fixture
def keys(short_run_keys, tmp_path):
    return short_run_keys | {"project": tmp_path / "runs", "name": "run", "save_seconds": 0}


@pytest.fixture
def run_directory(keys):
    return keys["project"] / keys["name"]


@pytest.fixture
def assert_matches_uninterrupted(run_directory, hash_weights):
    """A function that compares the files, weights and log of the run with those of an uninterrupted run."""

    def compare_runs(keys):
        reference_directory = yolonsa.train(**keys | {"name": "reference", "save_seconds": 60}).folder
        files = [
            sorted(path.relative_to(run) for path in run.rglob("*")) for run in (run_directory, reference_directory)
        ]
        assert files[0] == files[1]
        for weights in reference_directory.glob("weights/*"):
            assert hash_weights(run_directory / "weights" / weights.name) == hash_weights(weights)
        logs = [
            pd.read_csv(run / "results.csv").drop(columns="seconds") for run in (run_directory, reference_directory)
        ]
        pd.testing.assert_frame_equal(*logs)

    return compare_runs


@pytest.mark.slow
def test_resume_is_exact_after_twenty_random_kills(
    start_training, keys, run_directory, assert_matches_uninterrupted, block_weights, tmp_path
):
    (tmp_path / "scheme.yaml").write_text(SCHEME)
    keys |= {"scheme": tmp_path / "scheme.yaml", "model": block_weights, "shots": 4, "steps": 24}
    generator = random.Random(0)
    # The spacing ensures that the process is killed before it reaches the next point.
    kill_points = [(stage, step) for stage in ("virtual", "real", "both") for step in range(1, 24, 3)]
    for kill_index, point_index in enumerate(sorted(generator.sample(range(len(kill_points)), 20))):
        stage, step = kill_points[point_index]
        fault = KILL_AFTER_DELAY.format(stage=stage, step=step, delay=generator.uniform(0, 0.02))
        exit_code, log = start_training({"resume": run_directory} if kill_index else keys, fault).finish()
        assert exit_code == -signal.SIGKILL, log
    result = yolonsa.train(resume=run_directory)
    assert pd.read_csv(run_directory / "results.csv")["pseudo_labels"].sum() > 0
    assert [stage.steps for stage in result.stages] == [0, 24, 24, 24]
    assert_matches_uninterrupted(keys)


def test_resume_is_exact_after_kill_during_each_file_write(
    start_training, keys, run_directory, assert_matches_uninterrupted, tmp_path
):
    saved_paths_file, keys = tmp_path / "saved_paths.txt", keys | {"steps": 2}
    fault = KILL_BEFORE_EACH_SAVE.format(project=str(run_directory), saved_paths_file=str(saved_paths_file))
    while (outcome := start_training(keys | {"resume": run_directory.exists()}, fault).finish())[0] == -signal.SIGKILL:
        pass
    assert outcome[0] == 0, outcome[1]
    interrupted_files = {line.rpartition("/")[2] for line in saved_paths_file.read_text().splitlines()}
    assert interrupted_files > {"config.yaml", "progress.pt", "finished.json", "virtual.pt", "best.pt", "metrics.json"}
    assert_matches_uninterrupted(keys)


def test_resume_is_exact_after_kills_in_and_after_labeller_stage(
    start_training, keys, run_directory, assert_matches_uninterrupted, tiny_vit_directory, block_weights, tmp_path
):
    (tmp_path / "scheme.yaml").write_text(LABELLER_SCHEME)
    keys |= {"scheme": tmp_path / "scheme.yaml", "model": block_weights, "foundation": tiny_vit_directory, "steps": 30}
    keys |= {"labeller.lr0": 0.01, "adapt.steps": 4}
    for stage, requested_keys in (("labeller", keys), ("adapt", {"resume": run_directory})):
        exit_code, log = start_training(
            requested_keys, f"at_step({stage!r}, 2, lambda _: os.kill(os.getpid(), 9))"
        ).finish()
        assert exit_code == -signal.SIGKILL, log
    yolonsa.train(resume=run_directory)
    assert pd.read_csv(run_directory / "results.csv")["pseudo_labels"].sum() > 0
    assert_matches_uninterrupted(keys)


@pytest.mark.parametrize("names", ["SIGINT", "SIGTERM", "SIGHUP SIGHUP SIGTERM"])
def test_signal_saves_checkpoint_and_prints_resume_command(
    start_training, keys, run_directory, assert_matches_uninterrupted, names
):
    fault = f"""
signal.signal(signal.SIGHUP, signal.SIG_DFL)
at_step('real', 1, lambda _: [signal.raise_signal(signal.Signals[name]) for name in {names.split()}])
"""
    exit_code, log = start_training(keys | {"save_seconds": 600}, fault).finish()
    assert exit_code == 130 and log.endswith(f"To resume: yolonsa train resume={run_directory}\n")
    exit_code, log = start_training(
        {"resume": run_directory}, "at_step('real', 1, lambda _: sys.exit('trained a step twice'))"
    ).finish()
    assert exit_code == 0, log
    assert_matches_uninterrupted(keys)


@pytest.mark.parametrize("open_channel", ["os.pipe", "os.openpty"])
def test_closed_output_does_not_end_training(start_training, keys, run_directory, open_channel):
    fault = f"""
reader, writer = {open_channel}()
sys.stdout = open(writer, "w")
at_step('real', 1, lambda _: os.close(reader))
"""
    exit_code, log = start_training(keys, fault).finish()
    assert (exit_code, log) == (0, "") and (run_directory / "metrics.json").exists()


def test_resume_is_exact_after_failed_checkpoint_write(
    start_training, keys, run_directory, assert_matches_uninterrupted
):
    exit_code, log = start_training(keys | {"cache_gb": 0}, LIMIT_FILE_SIZE).finish()
    assert exit_code == 1 and "Traceback" not in log
    assert log.endswith(f"File too large. The saved state is intact. To resume: yolonsa train resume={run_directory}\n")
    assert [path.name for path in run_directory.glob("resume/*/*progress*")] == ["progress.pt"]
    yolonsa.train(resume=run_directory)
    assert_matches_uninterrupted(keys)


def test_nan_loss_is_recovered_and_reported(start_training, keys, run_directory, hash_weights):
    fault = "at_step('virtual', 1, lambda trainer: next(trainer.model.parameters()).data.fill_(float('nan')))"
    exit_code, log = start_training(keys, fault).finish()
    assert exit_code == 0 and "Stage 'virtual': NaN or infinite loss" in log
    assert hash_weights(run_directory / "weights/best.pt") != hash_weights(run_directory / "weights/virtual.pt")


def test_concurrent_runs_with_one_name_use_separate_directories(
    start_training, interrupt_training, keys, run_directory, snapshot_directory, hash_weights
):
    interrupt_training(keys)
    snapshot = snapshot_directory(run_directory)
    for process in [start_training(keys | {"seed": seed}) for seed in (1, 2)]:
        assert process.finish()[0] == 0
    assert snapshot_directory(run_directory) == snapshot
    assert len({hash_weights(run_directory.with_name(name) / "weights/best.pt") for name in ("run2", "run3")}) == 2


def test_resume_refuses_locked_run_and_does_not_modify_finished_run(
    interrupt_training, keys, run_directory, snapshot_directory
):
    interrupt_training(keys)
    with FileLock(run_directory / ".lock"), pytest.raises(YolonsaError, match="Another process is using the run"):
        yolonsa.train(resume=run_directory)
    result = yolonsa.train(resume=run_directory)
    snapshot = snapshot_directory(run_directory)
    assert yolonsa.train(resume=run_directory).stages == result.stages
    assert snapshot_directory(run_directory) == snapshot


def test_invalid_resume_request_writes_nothing(interrupt_training, keys, run_directory, snapshot_directory):
    unnamed_keys = keys | {"name": None}
    for run_keys in (keys, unnamed_keys, unnamed_keys):
        interrupt_training(run_keys)
    snapshot = snapshot_directory(run_directory.parent)
    for requested_keys, message in [
        (
            keys | {"resume": run_directory.with_name("rnu")},
            f"no run to resume in .*rnu. Unfinished runs: {run_directory}",
        ),
        (keys | {"resume": "Ture"}, "no run to resume in Ture"),
        (keys | {"resume": True, "name": "rnu"}, "no run to resume"),
        (unnamed_keys | {"resume": True}, "Several runs are unfinished"),
        ({"resume": run_directory, "imgsz": 128}, "was started with imgsz=64"),
    ]:
        with pytest.raises(YolonsaError, match=message):
            yolonsa.train(**requested_keys)
    assert snapshot_directory(run_directory.parent) == snapshot


@pytest.mark.parametrize(
    ("changed", "old", "new", "message"),
    [
        ("photos/train/labels/0.txt", b"\n0 ", b"\n1 ", "labelled images or labels changed"),
        ("renders/val/images/0.png", b"IEND\xaeB`\x82", b"IEND\xaeB`\x82\0", "source val images or labels changed"),
        ("data.yaml", b"- RED", b"- RED\n- green", "class names or the file of model= changed"),
        ("tiny.yaml", b"- 8", b"- 16", "class names or the file of model= changed"),
    ],
    ids=["label", "image", "classes", "model"],
)
def test_resume_names_changed_input(
    interrupt_training, keys, run_directory, block_dataset, tmp_path, changed, old, new, message
):
    dataset_copy = shutil.copytree(block_dataset, tmp_path / "blocks")
    interrupt_training(keys | {"data": dataset_copy / "data.yaml", "model": shutil.copy(keys["model"], dataset_copy)})
    (dataset_copy / changed).write_bytes((dataset_copy / changed).read_bytes().replace(old, new))
    with pytest.raises(YolonsaError, match=message):
        yolonsa.train(resume=run_directory)


@pytest.mark.parametrize(
    "path_keys",
    [{"data": "data.yaml", "root": "."}, {"data": "yamls/renders.yaml", "target": "photos"}],
    ids=["root", "target and Ultralytics path"],
)
def test_relative_paths_resume_from_another_working_directory(
    interrupt_training, keys, run_directory, block_dataset, hash_weights, tmp_path, monkeypatch, path_keys
):
    monkeypatch.chdir(shutil.copytree(block_dataset, tmp_path / "blocks"))
    Path("yamls").mkdir()
    Path("yamls/renders.yaml").write_text("path: renders\ntrain: train/images\nval: val/images\nnames: [blue, red]")
    keys |= path_keys | {"model": shutil.copy(keys["model"], "tiny.yaml")}
    interrupt_training(keys)
    expected = yolonsa.train(**keys | {"name": "reference"})
    monkeypatch.chdir(run_directory.parent)

    working_directories = set()
    callback = yolonsa.Callback()
    callback.on_step_end = lambda _: working_directories.add(Path.cwd())
    result = yolonsa.train(resume=run_directory.name, callbacks=[callback])
    assert working_directories == {run_directory.parent}
    assert (result.model, hash_weights(result.weights)) == ("tiny.yaml", hash_weights(expected.weights))


def test_offline_run_succeeds_unless_weights_are_missing(
    start_training, keys, run_directory, tmp_path, network_blocker_code
):
    exit_code, log = start_training(keys, network_blocker_code + DISABLE_SLEEP).finish()
    assert exit_code == 0 and "tried the network" not in log
    assert json.loads((run_directory / "metrics.json").read_bytes())["stages"][-1]["steps"] == 3
    empty_cache = f"from huggingface_hub import constants; constants.HF_HUB_CACHE = {str(tmp_path)!r}"
    exit_code, log = start_training(
        keys | {"model": "yolo-mnv3s"}, network_blocker_code + DISABLE_SLEEP + empty_cache
    ).finish()
    assert exit_code == 1 and "tried the network" in log
    assert log.splitlines()[-1].startswith("Error: Cannot get the pretrained weights")
    assert list(run_directory.parent.iterdir()) == [run_directory]


def test_resume_accepts_identical_data_that_was_copied_again(
    interrupt_training, keys, run_directory, block_dataset, assert_matches_uninterrupted, tmp_path
):
    keys |= {"data": shutil.copytree(block_dataset, tmp_path / "blocks") / "data.yaml"}
    interrupt_training(keys)
    shutil.rmtree(tmp_path / "blocks")
    shutil.copytree(block_dataset, tmp_path / "blocks", copy_function=shutil.copyfile)  # new modification times
    yolonsa.train(resume=run_directory)
    assert_matches_uninterrupted(keys)


class ImageTruncator(yolonsa.Callback):
    """Damages `paths` after the run has validated them."""

    def __init__(self, paths):
        self.paths = paths

    def on_run_start(self, event):
        for path in self.paths:
            path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("labellers", ["[foundation]", "[initial, foundation]"])
def test_images_damaged_during_a_run_are_skipped_and_named(
    keys, block_dataset, block_weights, tiny_vit_directory, tmp_path, monkeypatch, labellers
):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    directory = shutil.copytree(block_dataset, tmp_path / "blocks")
    paths = [directory / split / "images/3.png" for split in ("renders/train", "photos/train", "photos/val")]
    (tmp_path / "scheme.yaml").write_text(LABELLER_SCHEME.replace("steps: 1,", f"steps: 1, labellers: {labellers},"))
    keys |= {"scheme": tmp_path / "scheme.yaml", "model": block_weights, "foundation": tiny_vit_directory}
    keys |= {"data": directory / "data.yaml", "shots": 0, "labeller.steps": 30, "labeller.lr0": 0.01}
    result = yolonsa.train(**keys, callbacks=[ImageTruncator(paths)])
    assert [sum(note.startswith(f"Skipped: {path} ") for note in result.notes) for path in paths] == [1, 1, 1]
    assert (result.start.target.images, result.stages[-1].target.images) == (8, 8)


def test_run_stops_resumably_if_every_val_image_is_damaged(keys, run_directory, block_dataset, tmp_path):
    directory = shutil.copytree(block_dataset, tmp_path / "blocks")
    truncator = ImageTruncator(list(directory.glob("photos/val/images/*")))
    with pytest.raises(YolonsaError, match="None of 9 images is readable"):
        yolonsa.train(**keys | {"data": directory / "data.yaml"}, callbacks=[truncator])
    shutil.copytree(block_dataset, directory, dirs_exist_ok=True)
    assert yolonsa.train(resume=run_directory).stages[-1].target.images == 9
