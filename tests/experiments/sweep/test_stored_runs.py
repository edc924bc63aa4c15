"""Resuming after an algorithm change. tests/formats opens a sweep that release 0.3.0 itself wrote."""

import shutil
from pathlib import Path

import pytest
import yaml

from yolonsa.experiments.sweep.runner import run_sweep

SCHEME = "defaults: {epochs: 1}\nstages: [{name: only, streams: {source: 1}, lr0: %s}]\n"


@pytest.fixture
def sweep_directory(block_dataset, tiny_model, tmp_path, caplog):
    """A finished sweep as an unversioned release stored it, under keys that cannot be recomputed."""
    shutil.copytree(block_dataset, tmp_path / "data")
    (tmp_path / "scheme.yaml").write_text(SCHEME % 0.001)
    keys = {"data": str(tmp_path / "data/data.yaml"), "scheme": str(tmp_path / "scheme.yaml"), "model": str(tiny_model)}
    keys |= {"imgsz": 64, "batch": 2, "steps": "1,2", "device": "cpu", "project": str(tmp_path / "runs")}
    directory = run_sweep(keys, "compare").folder
    shutil.rmtree(directory / "stages")
    for index, manifest_path in enumerate(sorted(directory.glob("runs/*/config.yaml"))):
        manifest = yaml.safe_load(manifest_path.read_text())
        del manifest["algorithm_version"]
        manifest_path.write_text(yaml.safe_dump(manifest))
        manifest_path.parent.rename(directory / "runs" / f"stored-{index}")
    caplog.set_level("INFO", "yolonsa")
    return directory


def read_files(directory, pattern="**/[!.]*"):
    return {path: path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def interrupt_trial(root: Path):
    for name in ("report.html", "metrics.json"):
        (root / "runs/compare/runs/stored-1" / name).unlink()


def edit_label(root: Path):
    (root / "data/photos/val/labels/0.txt").write_text("0 0.5 0.5 0.3 0.3\n")


def edit_scheme(root: Path):
    (root / "scheme.yaml").write_text(SCHEME % 0.002)


def test_finished_sweep_opens_unmodified_and_a_missing_report_is_rebuilt(sweep_directory, caplog):
    stored_files = read_files(sweep_directory)
    result = run_sweep({"resume": sweep_directory}, "compare")
    assert {outcome.trial.label: outcome.folder.name for outcome in result.outcomes} == {
        "steps=1": "stored-0",
        "steps=2": "stored-1",
    }
    assert "algorithm version 1" in caplog.text and "stored results" in caplog.text
    assert read_files(sweep_directory) == stored_files

    (sweep_directory / "report.html").unlink()
    assert run_sweep({"resume": sweep_directory}, "compare").ranking == result.ranking
    assert "stored-1" in (sweep_directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize("modify", [interrupt_trial, edit_label, edit_scheme])
def test_incomplete_sweep_retrains_every_trial_and_keeps_the_stored_files(modify, sweep_directory, tmp_path, caplog):
    modify(tmp_path)
    stored_runs, stored_reports = read_files(sweep_directory / "runs"), read_files(sweep_directory, "[!.]*")
    result = run_sweep({"resume": sweep_directory}, "compare")
    assert "algorithm version 1" in caplog.text and "not ranked together" in caplog.text
    assert [outcome.folder.name.split("_")[0] for outcome in result.outcomes] == ["steps-1", "steps-2"]
    assert stored_runs.items() <= read_files(sweep_directory / "runs").items()

    run_sweep({"resume": sweep_directory, "steps": "1,2,3"}, "compare")  # must not archive the new reports
    assert len(stored_reports) == 4
    for path, content in stored_reports.items():
        assert path.with_name(f"{path.stem}.algorithm-1{path.suffix}").read_bytes() == content
