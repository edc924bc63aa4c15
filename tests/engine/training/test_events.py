"""`yolonsa.train(callbacks=...)`, on one device and on two."""

import os

import pandas as pd
import pytest

import yolonsa

pytestmark = pytest.mark.usefixtures("stub_report")


def create_recorder(calls):
    """A callback of closures, which cannot be pickled."""
    methods = [name for name in vars(yolonsa.Callback) if name.startswith("on_")]
    recorders = {name: lambda _, event, name=name: calls.append((name, event, os.getpid())) for name in methods}
    return type("Recorder", (yolonsa.Callback,), recorders)()


@pytest.mark.parametrize("device", ["cpu", "cpu,cpu"])
def test_events_arrive_once_in_order_in_the_calling_process(short_run_keys, block_weights, tmp_path, device):
    calls = []
    keys = short_run_keys | {"model": block_weights, "device": device, "project": tmp_path}
    result = yolonsa.train(**keys, callbacks=[create_recorder(calls)])

    def get_events(method_name):
        return [event for name, event, _ in calls if name == method_name]

    stage_calls = ["on_stage_start", *["on_step_start", "on_step_end"] * 3, "on_validation_end", "on_stage_end"]
    assert [name for name, *_ in calls] == ["on_run_start", "on_validation_end", *stage_calls * 2, "on_run_end"]
    assert {pid for *_, pid in calls} == {os.getpid()}
    [run_event] = get_events("on_run_start")
    assert run_event.output_directory == result.folder and run_event.config["batch"] == 4
    assert list(run_event.stages) == get_events("on_stage_start")
    assert (run_event.stages[0].name, run_event.stages[0].epochs) == ("virtual", pytest.approx(3 * 4 / 9))
    assert get_events("on_validation_end") == result.stages and get_events("on_run_end") == [result]
    assert [event.weights.name for event in get_events("on_stage_end")] == ["virtual.pt", "real.pt"]
    assert [event.step for event in get_events("on_step_start")] == [0, 1, 2] * 2
    steps, log = get_events("on_step_end"), pd.read_csv(result.folder / "results.csv")
    assert [event.lr for event in steps] == pytest.approx(list(log["lr"]), rel=1e-4)
    assert [event.losses["box"] for event in steps] == pytest.approx(list(log["loss/box"]), rel=1e-4)
    assert "callbacks" not in (result.folder / "config.yaml").read_text()


def test_labeller_stage_has_step_events_and_no_weights(short_run_keys, tiny_vit_directory, tmp_path):
    calls = []
    keys = short_run_keys | {
        "scheme": "auto",
        "shots": 0,
        "foundation": tiny_vit_directory,
        "foundation_views": 8,
        "steps": 1,
    }
    result = yolonsa.train(**keys, project=tmp_path, callbacks=[create_recorder(calls)])
    [labeller] = [event.result.name for name, event, _ in calls if name == "on_stage_end" and not event.weights]
    stepped = [event.stage for name, event, _ in calls if name == "on_step_end"]
    assert labeller in stepped and stepped == [stage.name for stage in result.stages]


def test_callback_exception_stops_every_rank(short_run_keys, tmp_path):
    class Failing(yolonsa.Callback):
        def on_step_end(self, event):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        yolonsa.train(
            **short_run_keys | {"device": "cpu,cpu", "steps": 10_000}, project=tmp_path, callbacks=[Failing()]
        )
    assert not (tmp_path / "train" / "metrics.json").exists()


def test_function_is_refused_as_a_callback(short_run_keys, tmp_path):
    with pytest.raises(yolonsa.YolonsaError, match=r"callbacks=.*instances of yolonsa.Callback"):
        yolonsa.train(**short_run_keys, project=tmp_path, callbacks=[print])
    assert not list(tmp_path.iterdir())
