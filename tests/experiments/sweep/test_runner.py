import csv
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from yolonsa.datasets.demo.dataset import draw_dataset
from yolonsa.detectors.loading import load_detector
from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep import runner
from yolonsa.experiments.sweep.runner import run_sweep
from yolonsa.terminal import log_to_console


@pytest.fixture(autouse=True)
def console_logging():
    with log_to_console():
        yield


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    data = draw_dataset(tmp_path / "data", source_train=6, source_val=2, target_train=4, target_val=3)
    small_keys = {
        "model": "yolo-mnv3s",
        "pretrained": "False",
        "imgsz": "64",
        "steps": "2",
        "batch": "2",
        "device": "cpu",
    }
    return {"data": str(data), "project": str(tmp_path / "runs"), "scheme": "ycvr", **small_keys}


@pytest.fixture
def trained_freezes(monkeypatch):
    """The `freeze` value of each trial passed to `train`."""
    calls, train = [], runner.train
    monkeypatch.setattr(
        runner, "train", lambda config, *args, **keys: calls.append(config.freeze) or train(config, *args, **keys)
    )
    return calls


def test_sigterm_interrupts_a_sweep_and_prints_the_resume_command(keys, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(runner, "run_trials_locally", lambda *_: signal.raise_signal(signal.SIGTERM))
    (tmp_path / "runs/site").mkdir(parents=True)
    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            run_sweep(keys | {"cluster": "local", "name": "site", "resume": resume}, "compare")
        assert capsys.readouterr().out.endswith(f"To resume: yolonsa compare resume={tmp_path}/runs/site2\n")


@pytest.mark.slow
def test_stages_are_shared_and_resuming_trains_only_what_is_missing_or_changed(keys, trained_freezes, tmp_path, capsys):
    first = run_sweep(keys | {"freeze": "none,head"}, "compare")
    output = capsys.readouterr().out
    assert output.index("Stages: 4, of which 3 are distinct") < output.index("[1/2]")
    assert [[stage.shared for stage in result.run.stages] for result in first.outcomes] == [
        [False, False],
        [True, False],
    ]
    assert {entry.label: entry.verdict for entry in first.ranking} == {
        "freeze=none": "control",
        "freeze=head": "cannot be told apart",
    }

    resumed = run_sweep({"resume": str(first.folder), "save_seconds": "5"}, "compare")
    assert trained_freezes == [[], ["head"]] and resumed.ranking == first.ranking
    with pytest.raises(YolonsaError, match="may only add"):
        run_sweep(keys | {"freeze": "none", "resume": "True"}, "compare")
    with pytest.raises(YolonsaError, match=f"Did you mean '{first.folder}'"):
        run_sweep({"resume": str(first.folder)[:-1]}, "compare")

    label = next(path for path in sorted((tmp_path / "data").rglob("*.txt")) if {"target", "val"} <= set(path.parts))
    label.write_text(label.read_text() + "0 0.5 0.5 0.31 0.31\n")
    changed = run_sweep(keys | {"resume": True}, "compare")
    old_box_count, new_box_count = (
        sum(row.boxes for row in sweep.outcomes[0].get_score("target").classes.values()) for sweep in (first, changed)
    )
    assert len(trained_freezes) == 4 and new_box_count == old_box_count + 1
    assert all(outcome.run.weights.exists() for outcome in first.outcomes + changed.outcomes)


def test_failed_trial_does_not_affect_others_and_is_retried_on_resume(keys, trained_freezes, tmp_path, monkeypatch):
    train = runner.train
    with monkeypatch.context() as patched:
        patched.setattr(
            runner, "train", lambda config, *args, **keys: train(config, *args, **keys) if config.freeze else 1 / 0
        )
        with pytest.raises(YolonsaError, match=r"1 of 2 trials failed, the first with: ZeroDivisionError.*resume="):
            run_sweep(keys | {"scheme": "yr", "freeze": ["none", "head"]}, "sweep")
    sweep_directory = tmp_path / "runs" / "sweep"
    failed, finished = csv.DictReader((sweep_directory / "results.csv").read_text().splitlines())
    assert "ZeroDivisionError" in failed["error"] and not failed["ap50"]
    assert float(finished["ap50"]) >= 0 and "1 of 2 trials failed" in (sweep_directory / "report.html").read_text(
        "utf-8"
    )
    assert "Traceback" in (sweep_directory / f"{failed['folder']}.error.txt").read_text()

    assert all(outcome.run for outcome in run_sweep({"resume": sweep_directory}, "sweep").outcomes)
    assert trained_freezes == [["head"], []] and not list(sweep_directory.rglob("*.error.txt"))


@pytest.mark.parametrize(
    ("invalid_keys", "message"),
    [
        ({"scheme": "ycvr,ycsv"}, "Did you mean 'ycs?vr'"),
        ({"contrl": "ycvr"}, "Did you mean 'control'"),
        ({"rael.steps": "1,2"}, "Did you mean 'real'"),
        ({"cfg": "vwppe-tabel1"}, "Did you mean 'vwppe-table1'"),
        ({"device": "99"}, "device=99"),
        ({"device": "1", "cluster": "local"}, "CUDA_VISIBLE_DEVICES"),
        ({"cluster": "locl"}, "must be local"),
        ({"resume": "True"}, "no sweep to resume"),
    ],
)
def test_invalid_keys_are_rejected_before_a_directory_is_created(keys, invalid_keys, message, tmp_path):
    with pytest.raises(YolonsaError, match=message):
        run_sweep(keys | invalid_keys, "compare")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_local_cluster_opens_no_socket_and_resumes_a_killed_trial_to_the_same_weights(keys, tmp_path):
    keys |= {"freeze": "none,head", "virtual.steps": "20", "save_seconds": "0"}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    driver = subprocess.Popen([sys.executable, "-m", "yolonsa", "compare", "cluster=local", *arguments])
    sweep_directory = tmp_path / "runs" / "compare"
    try:
        while not (checkpoints := list(sweep_directory.glob("stages/*/progress.pt"))):
            assert driver.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(driver.pid).children()
        assert not [
            socket for process in (psutil.Process(driver.pid), *workers) for socket in process.net_connections()
        ]
        assert workers and not checkpoints[0].with_name("finished.json").exists()
        for worker in workers:
            worker.kill()
        assert driver.wait(600) == 0
    finally:
        driver.kill()
    reference = run_sweep(keys | {"name": "reference", "cluster": "local"}, "compare")
    for outcome in reference.outcomes:
        paths = (outcome.run.weights, sweep_directory / "runs" / outcome.folder.name / "weights" / "best.pt")
        expected, actual = (load_detector(path)[0].state_dict() for path in paths)
        torch.testing.assert_close(expected, actual)


def test_without_target_labels_nothing_is_ranked(keys, tmp_path, capsys):
    for label in (tmp_path / "data" / "target").rglob("*.txt"):
        label.unlink()
    result = run_sweep(keys | {"scheme": "source", "samples": "4,900"}, "sweep")
    assert [(entry.label, entry.ap50, entry.verdict) for entry in result.ranking] == [
        ("samples=4", None, "no target labels"),
        ("samples=900", None, "no target labels"),
    ]
    output = capsys.readouterr().out
    assert "there is no ranking" in output and "samples=900, but the source has 6 images." in output
