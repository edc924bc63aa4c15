"""Weights, runs and a sweep written by release 0.3.0. See write_version_1.py."""

import json
import tarfile
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import yolonsa
from yolonsa.datasets import fingerprints
from yolonsa.datasets.io.array_cache import get_file_signature

FIXTURE_DIRECTORY = Path(__file__).parent
ORIGINAL_ROOT = "/tmp/yolonsa-format-1"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Extract the fixtures into the working directory, and make it stand in for the one that they were written in."""
    root = tmp_path.resolve()
    with tarfile.open(FIXTURE_DIRECTORY / "version_1.tar.xz") as archive:
        archive.extractall(root)
    for path in [*root.rglob("*.yaml"), *root.rglob("images/*.txt")]:
        path.write_bytes(path.read_bytes().replace(ORIGINAL_ROOT.encode(), bytes(root)))
    # The stored fingerprints cover absolute image paths. Sizes, modification times and labels are compared unchanged.
    monkeypatch.setattr(
        fingerprints, "get_file_signature", lambda path: get_file_signature(path).replace(str(root), ORIGINAL_ROOT)
    )
    monkeypatch.chdir(root)
    return root


def read_files(directory, pattern="[!.]*"):
    return {path: path.read_bytes() for path in directory.rglob(pattern) if path.is_file()}


def assert_scores_match_stored(result, metrics):
    assert [(stage.name, stage.steps) for stage in result.stages] == [
        (stage["name"], stage["steps"]) for stage in metrics["stages"]
    ]
    for stage, stored_stage in zip(result.stages, metrics["stages"], strict=True):
        for domain in ("source", "target"):
            score, stored_score = getattr(stage, domain), stored_stage[domain]
            assert (score.ap50, score.ap50_95) == (stored_score["ap50"], stored_score["ap50_95"])


@pytest.mark.parametrize("weights", ["finished_run/weights/best.pt", "fcos.pt"])
def test_weights_reproduce_the_recorded_predictions(weights, root):
    if weights == "fcos.pt":
        (root / weights).write_bytes(zstd.decompress((FIXTURE_DIRECTORY / "version_1_fcos.pt.zst").read_bytes()))
    expected = json.loads((root / "predictions.json").read_bytes())[weights]
    (prediction,) = yolonsa.predict(
        model=weights, source="dataset/target/val/images/0.png", conf=0.001, max_det=4, device="cpu"
    )
    assert prediction.names == expected["names"]
    np.testing.assert_allclose(prediction.boxes, expected["boxes"], atol=0.05)
    np.testing.assert_allclose(prediction.scores, expected["scores"], atol=5e-4)


def test_finished_run_opens_with_its_results_and_is_not_modified(root):
    stored_files = read_files(root / "finished_run")
    result = yolonsa.train(resume="finished_run")
    assert result.names == ["red", "blé"]
    assert_scores_match_stored(result, json.loads(stored_files[root / "finished_run/metrics.json"]))
    assert read_files(root / "finished_run") == stored_files


def test_report_of_a_finished_run_is_rebuilt_from_its_stored_files(root):
    (root / "finished_run/report.html").unlink()
    result = yolonsa.train(resume="finished_run")
    assert f"{result.stages[-1].target.ap50_95:.1f}" in (root / "finished_run/report.html").read_text("utf-8")


def test_interrupted_run_resumes_and_reports_which_algorithm_trained_each_stage(root, capsys):
    run_directory = root / "interrupted_run"
    (checkpoint,) = read_files(run_directory, "progress.pt").values()
    stored_rows = pd.read_csv(run_directory / "results.csv")
    stored_scores = yolonsa.val(model=run_directory / "weights/s2.pt", data="dataset/data.yaml", device="cpu")

    result = yolonsa.train(resume=run_directory, device="cpu")

    stages = {stage.name: stage for stage in result.stages}
    assert [stages[name].steps for name in ("s1", "s2", "s3")] == [6, 6, 6]
    (note,) = [note for note in result.notes if "algorithm version 1" in note]
    assert "earlier algorithm: s1, s2." in note and "current algorithm: s3." in note
    assert note in capsys.readouterr().out
    assert "earlier algorithm: s1, s2." in (run_directory / "report.html").read_text("utf-8")
    rows = pd.read_csv(run_directory / "results.csv")
    pd.testing.assert_frame_equal(rows.loc[rows.stage != "s3", stored_rows.columns], stored_rows)
    scores = yolonsa.val(model=run_directory / "weights/s2.pt", data="dataset/data.yaml", device="cpu")
    assert scores.target == stored_scores.target
    assert list(read_files(run_directory / "algorithm-1", "progress.pt").values()) == [checkpoint]
    assert yolonsa.val(model=result.weights, data="dataset/data.yaml", device="cpu").target.ap50 > 90


def test_interrupted_run_is_refused_after_an_image_changes(root):
    (root / "dataset/source/train/images/0.png").touch()
    with pytest.raises(yolonsa.YolonsaError, match=r"source.* changed"):
        yolonsa.train(resume="interrupted_run")


def test_finished_sweep_opens_with_its_results_and_is_not_modified(root, capsys):
    stored_files = read_files(root / "sweep")
    result = yolonsa.compare(resume="sweep")
    assert "algorithm version 1" in capsys.readouterr().out
    assert [entry.label for entry in result.ranking] == ["lr0=0.001", "lr0=0.002"]
    assert len(result.outcomes) == 2
    for outcome in result.outcomes:
        assert_scores_match_stored(outcome.run, json.loads(stored_files[outcome.folder / "metrics.json"]))
    assert read_files(root / "sweep") == stored_files


def test_extended_sweep_ranks_only_new_runs_and_keeps_the_stored_ones(root, capsys):
    stored_files, stored_ranking = read_files(root / "sweep/runs"), (root / "sweep/ranking.csv").read_bytes()
    result = yolonsa.compare(resume="sweep", lr0="0.001,0.002,0.003")
    assert "algorithm version 1" in capsys.readouterr().out
    assert len(result.ranking) == 3
    assert not [outcome for outcome in result.outcomes if outcome.folder / "metrics.json" in stored_files]
    assert stored_files.items() <= read_files(root / "sweep/runs").items()
    assert (root / "sweep/ranking.algorithm-1.csv").read_bytes() == stored_ranking
