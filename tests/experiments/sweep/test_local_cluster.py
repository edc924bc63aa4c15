import importlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from yolonsa.config import TrainConfig
from yolonsa.experiments.sweep.local_cluster import build_worker_environments, run_trials_locally
from yolonsa.experiments.sweep.resources import MAX_RETRIES
from yolonsa.interrupts import handle_interrupts

TRIAL_FUNCTIONS = """
import os, sys, time

def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def wait_for_other_trial(config, path):
    path.touch()
    wait_until(lambda: len(list(path.parent.glob("trial*"))) == 2)

def die_until_attempt(config, path):
    with path.open("a") as file:
        file.write("x")
    if len(path.read_text()) < config.steps:
        print("out of memory", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)

def wait_for_interrupt(config, path):
    try:
        path.write_text("running")
        wait_until(lambda: False)
    except KeyboardInterrupt:
        time.sleep(0.3)
        path.write_text("saved")
        raise
"""


@pytest.fixture
def functions(tmp_path, monkeypatch):
    """A module that a worker can import only through this process's `sys.path`."""
    (tmp_path / "worker_functions.py").write_text(TRIAL_FUNCTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("worker_functions")
    del sys.modules["worker_functions"]


def create_jobs(directory, *step_counts):
    return [(TrainConfig(device="cpu", steps=steps), directory / f"trial{steps}") for steps in step_counts]


@pytest.mark.parametrize(
    ("visible_devices", "device", "parallel", "expected_gpus", "expected_threads"),
    [
        ("", None, None, ["0", "1", "2", "3"], "4"),
        ("7,5,GPU-a,2", "0,1", None, ["7,5", "GPU-a,2"], "8"),
        ("", "0", 2, ["0", "1"], "4"),
        ("", "0", 6, ["0", "1", "2", "3", "0", "1"], "2"),
        ("", "0,1,2", 2, ["0,1,2", "0,1,2"], "8"),
        ("", "cpu", 3, ["", "", ""], "5"),
    ],
)
def test_workers_share_gpus_only_if_parallel_exceeds_them(
    visible_devices, device, parallel, expected_gpus, expected_threads, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert build_worker_environments(device, 20, parallel) == [
        {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": expected_threads} for gpus in expected_gpus
    ]


def test_trials_run_concurrently(functions, tmp_path):
    jobs = create_jobs(tmp_path, 1, 2)
    assert dict(run_trials_locally(functions.wait_for_other_trial, jobs, 2)) == {path: None for _, path in jobs}


def test_trial_of_a_dead_worker_is_retried_up_to_the_limit(functions, tmp_path):
    jobs = create_jobs(tmp_path, 2, 99)
    errors = dict(run_trials_locally(functions.die_until_attempt, jobs, 2))
    assert [len(path.read_text()) for _, path in jobs] == [2, 1 + MAX_RETRIES]
    assert [errors[path] for _, path in jobs] == [
        None,
        "The worker process died 4 times (last exit code -9). out of memory",
    ]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_lets_workers_save_and_starts_no_further_trial(functions, tmp_path, signal_number):
    jobs = create_jobs(tmp_path, 1, 2, 3)
    initial_children = set(psutil.Process().children())

    def interrupt_when_running():
        functions.wait_until(lambda: jobs[0][1].exists() and jobs[1][1].exists())
        os.kill(os.getpid(), signal_number)

    with ThreadPoolExecutor(1) as executor, pytest.raises(KeyboardInterrupt), handle_interrupts():
        executor.submit(interrupt_when_running)
        list(run_trials_locally(functions.wait_for_interrupt, jobs, 2))
    assert [path.exists() and path.read_text() for _, path in jobs] == ["saved", "saved", False]
    assert set(psutil.Process().children()) <= initial_children
