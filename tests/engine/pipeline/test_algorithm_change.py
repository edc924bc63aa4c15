"""Resuming a run whose manifest records no algorithm version."""

import pytest
import torch
import yaml

import yolonsa

pytestmark = pytest.mark.usefixtures("stub_report")


@pytest.fixture
def keys(short_run_keys, tmp_path):
    return short_run_keys | {"project": tmp_path, "save_seconds": 0}


@pytest.fixture
def run_directory(keys, interrupt_training):
    """A run with the stage `virtual` finished, and a checkpoint of `real` that no trainer can load."""
    interrupt_training(keys)
    directory = keys["project"] / "train"
    values = yaml.safe_load((directory / "config.yaml").read_bytes())
    del values["algorithm_version"], values["notes"]
    (directory / "config.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    torch.serialization.save({}, next(directory.glob("resume/*/progress.pt")))
    return directory


def test_finished_stage_is_reused_and_named_after_a_second_resume(
    run_directory, keys, interrupt_training, hash_weights, capsys
):
    interrupt_training({"resume": run_directory})
    output = capsys.readouterr().out.rpartition("Scheme ycsvr")[2]
    assert "Stages from the earlier algorithm: virtual." in output and "virtual: 3/3" not in output
    result = yolonsa.train(resume=run_directory)
    (note,) = (note for note in result.notes if "algorithm version 1" in note)
    assert "earlier algorithm: virtual." in note and "current algorithm: real." in note
    assert len(list(run_directory.glob("algorithm-1/*/progress.pt"))) == 1
    assert hash_weights(result.weights) == hash_weights(yolonsa.train(**keys).weights)


@pytest.mark.parametrize("transform", [lambda tensor: tensor[:1], lambda tensor: 2 * tensor], ids=["shape", "scale"])
def test_incompatible_state_is_archived_and_retrained(run_directory, keys, hash_weights, transform):
    state_path = next(run_directory.glob("resume/*/result.pt"))
    state = torch.load(state_path, weights_only=True)
    name = next(iter(state))
    torch.serialization.save(state | {name: transform(state[name])}, state_path)
    stored_state, stored_weights = state_path.read_bytes(), (run_directory / "weights/virtual.pt").read_bytes()

    result = yolonsa.train(resume=run_directory)
    assert any("trains again from the first stage" in note for note in result.notes)
    assert not any("earlier algorithm:" in note for note in result.notes)
    assert (run_directory / "algorithm-1/weights/virtual.pt").read_bytes() == stored_weights
    assert (run_directory / "algorithm-1" / state_path.parent.name / "result.pt").read_bytes() == stored_state
    assert hash_weights(result.weights) == hash_weights(yolonsa.train(**keys).weights)
