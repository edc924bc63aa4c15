"""Fixtures that run, interrupt and compare short runs on the block dataset."""

import multiprocessing
from hashlib import sha256

import pytest

import yolonsa
from yolonsa.detectors.loading import load_detector
from yolonsa.engine import train
from yolonsa.engine.training.trainer import StageTrainer


@pytest.fixture(scope="session")
def short_run_keys(block_dataset, tiny_model):
    """The keys of a run of three steps per stage."""
    keys = {"data": str(block_dataset / "data.yaml"), "model": str(tiny_model), "scheme": "ycsvr", "device": "cpu"}
    return keys | {"imgsz": 64, "batch": 4, "steps": 3, "amp": False}


@pytest.fixture(scope="session")
def hash_weights():
    """A hash of every tensor in a weights file, or in one part of it."""

    def compute_hash(path, part=None):
        detector = load_detector(path)[0]
        modules = detector.parts()[part] if part else [detector]
        tensors = [tensor for module in modules for tensor in module.state_dict().values()]
        assert tensors and all(tensor.isfinite().all() for tensor in tensors)
        return sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()

    return compute_hash


@pytest.fixture(scope="session")
def snapshot_directory():
    """A function that maps each path under a directory to its bytes and modification time."""
    return lambda directory: {
        str(path.relative_to(directory)): (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns)
        for path in directory.rglob("*")
    }


@pytest.fixture
def stub_report(monkeypatch):
    """Skip the report, whose plots take longer than a short run."""
    monkeypatch.setattr(train, "write_run_page", lambda directory: (directory / "report.html").touch())


@pytest.fixture
def interrupt_training(monkeypatch):
    """A function that trains with the given keys, and interrupts the stage `real` after its first step."""
    train_step = StageTrainer.train_step

    def step_or_interrupt(trainer, batch):
        if (trainer.stage.name, trainer.step) == ("real", 1):
            raise KeyboardInterrupt
        train_step(trainer, batch)

    def run_until_interrupt(keys):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(StageTrainer, "train_step", step_or_interrupt)
            yolonsa.train(**keys)

    return run_until_interrupt


COMMAND = """
import os, signal, sys
from yolonsa import cli, files
from yolonsa.engine import train
from yolonsa.engine.training.trainer import StageTrainer

def at_step(stage, step, action, train_step=StageTrainer.train_step):
    def patched_step(trainer, batch):
        if (trainer.stage.name, trainer.step) == (stage, step) and trainer.callbacks:  # timing runs have no callbacks
            action(trainer)
        train_step(trainer, batch)
    StageTrainer.train_step = patched_step

sys.stdout = sys.stderr = open(log_path, "w", buffering=1)
for stream in (1, 2):
    os.dup2(sys.stdout.fileno(), stream)
signal.signal(signal.SIGINT, signal.default_int_handler)
train.write_run_page = lambda directory: files.write_text(directory / "report.html", "")
exec(fault)
sys.exit(cli.main(arguments))
"""


@pytest.fixture
def start_training(tmp_path):
    """Start `yolonsa train` in a process with preloaded imports, which first executes the code in `fault`."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["yolonsa.cli", "yolonsa.engine.train", "torch._dynamo"])

    def start(keys, fault=""):
        arguments, log_path = (
            ["train", *(f"{key}={value}" for key, value in keys.items())],
            tmp_path / f"{len(processes)}.log",
        )
        process = context.Process(
            target=exec, args=(COMMAND, {"arguments": arguments, "fault": fault, "log_path": log_path})
        )
        process.start()
        processes.append(process)

        def finish():
            process.join(240)
            return process.exitcode, log_path.read_text()

        process.finish = finish
        return process

    yield start
    for process in processes:
        process.kill()
