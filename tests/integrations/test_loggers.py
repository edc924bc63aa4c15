"""The experiment loggers, read back from event files, a local MLflow store and W&B's offline run files."""

import json
import os
import struct
import sys
from collections import defaultdict

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolonsa

LOGGER_NAMES = ("tensorboard", "mlflow", "wandb")
ALL_LOGGERS = dict.fromkeys(LOGGER_NAMES, True)
WANDB_BLOCK_BYTES, WANDB_HEADER_BYTES = 32768, 7


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # W&B reads the environment once for each session


@pytest.fixture
def keys(block_dataset, block_weights, tmp_path):
    paths = {"data": block_dataset / "data.yaml", "model": block_weights, "project": tmp_path / "runs"}
    return {key: str(path) for key, path in paths.items()} | {
        **{"scheme": "ycsvr", "device": "cpu", "imgsz": 64, "batch": 4, "steps": 3, "amp": False}
    }


def open_mlflow_client(database_path):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{database_path}")


def read_mlflow_run(run_directory, database_path=None, experiment_name="yolonsa"):
    """Return the one MLflow run of `run_directory`, and its (step, value) pairs by metric."""
    client = open_mlflow_client(database_path or run_directory.parent / "mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id])
    [run] = [run for run in runs if run.data.tags["output_directory"] == str(run_directory)]
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return run, {key: sorted((item.step, item.value) for item in history) for key, history in histories.items()}


def iterate_wandb_records(directory):
    """Parse the offline run files under `directory`, which have LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        content, offset, payload = path.read_bytes(), WANDB_HEADER_BYTES, b""
        while offset + WANDB_HEADER_BYTES <= len(content):
            if (padding := -offset % WANDB_BLOCK_BYTES) in range(1, WANDB_HEADER_BYTES):
                offset += padding
                continue
            _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
            offset += WANDB_HEADER_BYTES + length
            payload += content[offset - length : offset]
            if chunk_type in (1, 4):  # a complete record, or its last chunk
                yield Record.FromString(payload)
                payload = b""


def read_wandb_series(directory):
    series = defaultdict(list)
    for record in iterate_wandb_records(directory):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for key in (key for key in row if "/" in key):
            series[key].append((row[f"{key.partition('/')[0]}/step"], row[key]))
    return series


def read_tensorboard_series(run_directory):
    series = {}
    for stage_directory in (run_directory / "tensorboard").iterdir():
        events = EventAccumulator(str(stage_directory)).Reload()
        for tag in events.Tags()["scalars"]:
            series[f"{stage_directory.name}/{tag}"] = [(item.step, item.value) for item in events.Scalars(tag)]
    return series


def assert_series_match_result(series, result):
    rows = pd.read_csv(result.folder / "results.csv")
    assert len(rows) == 6
    for stage_name, stage_rows in rows.groupby("stage"):
        for column in ("loss/box", "lr"):
            expected = dict(zip(stage_rows["step"], stage_rows[column], strict=True))
            assert dict(series[f"{stage_name}/{column}"]) == pytest.approx(expected, rel=1e-4)
    for stage in result.stages:
        assert dict(series[f"{stage.name}/target/ap50"]) == pytest.approx({stage.steps: stage.target.ap50})
        assert dict(series[f"{stage.name}/source/ap50_95"]) == pytest.approx({stage.steps: stage.source.ap50_95})
    assert dict(series["best/target/ap50_95"]) == pytest.approx({0: result.stages[-1].target.ap50_95})


def assert_all_loggers_match_result(result):
    assert_series_match_result(read_tensorboard_series(result.folder), result)
    assert_series_match_result(read_wandb_series(result.folder), result)
    assert_series_match_result(read_mlflow_run(result.folder)[1], result)


@pytest.mark.slow
def test_loggers_receive_losses_and_scores_from_two_devices_with_telemetry_disabled(keys):
    environments = []

    class EnvironmentRecorder(yolonsa.Callback):
        def on_run_start(self, event):
            environments.append(dict(os.environ))

    result = yolonsa.train(**keys | {"device": "cpu,cpu"}, **ALL_LOGGERS, callbacks=[EnvironmentRecorder()])
    assert_all_loggers_match_result(result)
    run, _ = read_mlflow_run(result.folder)
    assert (run.info.status, run.info.run_name, run.data.params["batch"]) == ("FINISHED", "train", "4")
    [environment] = environments
    assert (environment["MLFLOW_DISABLE_TELEMETRY"], environment["WANDB_ERROR_REPORTING"]) == ("true", "false")
    assert not {"MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"} & os.environ.keys()


def test_resumed_run_continues_logger_runs_named_by_environment(keys, tmp_path, monkeypatch):
    class Interrupter(yolonsa.Callback):
        def on_step_end(self, event):
            if (event.stage, event.step) == ("real", 2):
                raise KeyboardInterrupt

    database_path, run_directory = tmp_path / "custom.db", tmp_path / "runs/train"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database_path}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "custom")
    monkeypatch.setenv("WANDB_PROJECT", "custom")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        yolonsa.train(**keys, **ALL_LOGGERS, save_seconds=0, callbacks=[Interrupter()])
    assert read_mlflow_run(run_directory, database_path, "custom")[0].info.status == "KILLED"

    result = yolonsa.train(resume=run_directory)
    run, mlflow_series = read_mlflow_run(run_directory, database_path, "custom")
    for series in (mlflow_series, read_wandb_series(tmp_path), read_tensorboard_series(run_directory)):
        assert_series_match_result(series, result)
    assert run.info.status == "FINISHED"
    assert [step for step, _ in mlflow_series["real/seconds"]] == [1, 2, 3]
    assert len(mlflow_series["virtual/target/ap50"]) == 1
    wandb_runs = [record.run for record in iterate_wandb_records(tmp_path) if record.HasField("run")]
    assert [project for project, _ in {(run.project, run.run_id) for run in wandb_runs}] == ["custom"]
    assert not (tmp_path / "runs/mlflow.db").exists() and not (run_directory / "wandb").exists()


def test_each_sweep_trial_logs_its_shared_stages_too(keys):
    from yolonsa.engine.pipeline.results import TrainResult

    sweep = yolonsa.compare(**keys, **ALL_LOGGERS, freeze=["head", "backbone"], seed=0)
    results = [TrainResult.load(path.parent) for path in sweep.folder.rglob("metrics.json")]
    assert len(results) >= 2 and any(stage.shared for result in results for stage in result.stages)
    for result in results:
        assert_all_loggers_match_result(result)


@pytest.mark.parametrize("verb", [yolonsa.train, yolonsa.sweep])
@pytest.mark.parametrize("name", LOGGER_NAMES)
def test_missing_extra_raises_before_any_directory_is_created(name, verb, keys, tmp_path, monkeypatch):
    keys |= {name: True} | ({"samples": [4, 8]} if verb is yolonsa.sweep else {})
    with monkeypatch.context() as patch, pytest.raises(yolonsa.YolonsaError, match=rf"install 'yolonsa\[{name}\]'"):
        patch.setitem(sys.modules, name, None)
        verb(**keys)
    assert not (tmp_path / "runs").exists()


def test_invalid_tracking_uri_raises_before_first_step(keys, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unsupported://store")
    with pytest.raises(yolonsa.YolonsaError, match="Check MLFLOW_TRACKING_URI"):
        yolonsa.train(**keys, mlflow=True)
    assert not (tmp_path / "runs/train/results.csv").exists()
