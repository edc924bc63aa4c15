"""One run on two CPU ranks, in real processes."""

import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import yolonsa
from yolonsa import YolonsaError

SCHEME = """
stages:
  - {name: virtual, streams: {source: 1}, steps: 12}
  - {name: both, streams: {source: 1, unlabelled: 1}, views: [light, heavy], steps: 12, freeze: head}
"""
SAVE_RANK_STATE_SCRIPT = """
import os, sys, torch
from yolonsa import cli
from yolonsa.engine.pipeline.stages import detector

def train_and_save_state(trainer, *arguments, run=detector.train_with_callbacks):
    run(trainer, *arguments)
    state = {"teacher": trainer.ema.model.state_dict(), "images": trainer.loader.get_batch(0).images}
    torch.save(state, f"{trainer.stage.name}-{os.environ['RANK']}.pt")

detector.train_with_callbacks = train_and_save_state
sys.exit(cli.main())
"""
LABELLING_SCHEME = """
stages:
  - {name: labeller, trains: labeller, labellers: [initial, foundation], streams: {source: 1, unlabelled: 1}, steps: 2}
  - {name: adapt, streams: {source: 1, unlabelled: 1}, labels: both, steps: 1}
"""
SAVE_RANK_LABELS_SCRIPT = """
import os, sys, torch
from yolonsa import cli
from yolonsa.engine.labellers.ensemble import EnsembleLabeller
from yolonsa.engine.labellers.foundation_features import FeatureExtractor

encoded_images = set()

def record_images(extractor, records, load=FeatureExtractor.load_image_features):
    encoded_images.update(str(record.image) for record in records)
    return load(extractor, records)

def refine_and_save(*arguments, refine=EnsembleLabeller.refine_labels):
    labels = refine(*arguments)
    torch.save([encoded_images, labels.counts, labels.boxes, labels.scores], f"{os.environ.get('RANK', 'single')}.pt")
    return labels

FeatureExtractor.load_image_features, EnsembleLabeller.refine_labels = record_images, refine_and_save
sys.exit(cli.main())
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def keys(short_run_keys, block_weights, tmp_path_factory):
    scheme = tmp_path_factory.mktemp("scheme") / "scheme.yaml"
    scheme.write_text(SCHEME)
    return {key: value for key, value in short_run_keys.items() if key != "steps"} | {
        "scheme": scheme,
        "model": block_weights,
    }


@pytest.fixture(scope="module")
def run_isolated():
    """Run a command in a network namespace that has only loopback."""
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs strace, ip and network namespaces")

    def run(*command, cwd):
        namespace = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        result = subprocess.run([*namespace, *command], cwd=cwd, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="module")
def torchrun_result(keys, run_isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("torchrun")
    (directory / "script.py").write_text(SAVE_RANK_STATE_SCRIPT)
    arguments = (f"{key}={value}" for key, value in keys.items())
    return directory, run_isolated(*TORCHRUN, "--master-port=29500", "script.py", "train", *arguments, cwd=directory)


def wait_for_ranks(process, is_saved):
    """Wait until `is_saved()` is true, and return the run's child processes."""
    deadline = time.monotonic() + 240
    while not is_saved():
        assert process.is_alive() and time.monotonic() < deadline, process.finish()
        time.sleep(0.005)
    return psutil.Process(process.pid).children()


def test_ranks_load_different_images_and_share_one_teacher(torchrun_result):
    directory, output = torchrun_result
    for stage in ("virtual", "both"):
        first, second = (torch.load(directory / f"{stage}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["teacher"], second["teacher"], rtol=0, atol=0)
        assert len(first["images"]) == 2 and not torch.equal(first["images"], second["images"])
    assert [path.name for path in (directory / "runs").iterdir()] == ["train"]
    assert output.count("Weights: ") == 1


@pytest.mark.slow
def test_ranks_divide_the_labelling_and_match_one_process(keys, run_isolated, tiny_vit_directory, tmp_path):
    (tmp_path / "script.py").write_text(SAVE_RANK_LABELS_SCRIPT)
    (tmp_path / "scheme.yaml").write_text(LABELLING_SCHEME)
    keys = keys | {"scheme": "scheme.yaml", "foundation": tiny_vit_directory, "foundation_views": 16, "shots": 0}
    arguments = ["script.py", "train", *(f"{key}={value}" for key, value in keys.items())]
    run_isolated(*TORCHRUN, "--master-port=29500", *arguments, cwd=tmp_path)
    run_isolated(sys.executable, *arguments, cwd=tmp_path)
    first, second, single = (torch.load(tmp_path / f"{name}.pt") for name in (0, 1, "single"))
    assert first[0] and second[0] and first[0].isdisjoint(second[0]) and first[0] | second[0] == single[0]
    assert single[1].sum() > 0
    for rank_labels in (first, second):
        torch.testing.assert_close(rank_labels[1:], single[1:], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_resume_after_killed_worker_and_interrupt_is_exact_and_uses_only_loopback(
    start_training, keys, run_isolated, torchrun_result, hash_weights, tmp_path
):
    directory = tmp_path / "runs/train"
    process = start_training(keys | {"device": "cpu,cpu", "project": directory.parent, "save_seconds": 0})
    ranks = wait_for_ranks(process, lambda: any(directory.glob("resume/*/progress.pt")))
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    code, log = process.finish()
    assert code == 1 and "A training process failed" in log
    assert not any(rank.is_running() for rank in ranks)

    process = start_training({"resume": directory})
    ranks = wait_for_ranks(
        process, lambda: any(directory.glob("weights/*.pt")) and any(directory.glob("resume/*/progress.pt"))
    )
    psutil.Process(process.pid).send_signal(signal.SIGTERM)
    code, log = process.finish()
    assert code == 130 and "To resume" in log and "Traceback" not in log
    assert not any(rank.is_running() for rank in ranks)
    assert not (directory / "weights/both.pt").exists()

    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", "trace"]
    run_isolated(*strace, sys.executable, "-m", "yolonsa", "train", "resume=True", cwd=tmp_path)
    assert hash_weights(directory / "weights/best.pt") == hash_weights(
        torchrun_result[0] / "runs/train/weights/best.pt"
    )
    trace = (tmp_path / "trace").read_text()
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace)
    assert addresses and set(addresses) <= {"127.0.0.1", "::1"}
    assert "htons(53)" not in trace


@pytest.mark.parametrize(("batch", "message"), [(5, "cannot be split over 2 devices"), (2, "too few")])
def test_indivisible_batch_raises_before_ranks_start(short_run_keys, tmp_path, batch, message):
    with pytest.raises(YolonsaError, match=message):
        yolonsa.train(**short_run_keys | {"device": "cpu,cpu", "batch": batch, "project": tmp_path})
    assert not any(tmp_path.iterdir())
