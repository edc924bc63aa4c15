"""The defaults of stages that start from trained weights."""

import pytest

import yolonsa
from yolonsa.config import parse_train_config
from yolonsa.engine.pipeline.fine_tuning import apply_fine_tuning_defaults
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.schemes import Stage, load_scheme


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (6e-4, True, "Muon")),
        ({"classes": "RED"}, (1e-4, True, "AdamW")),
        ({"freeze_bn": False, "optimizer": "AdamW"}, (6e-4, False, "AdamW")),
        ({"lr0": 0.01}, (0.01, False, "AdamW")),
        ({"optimizer": "SGD"}, (None, False, "SGD")),
        ({"pretrained": False}, (None, False, "AdamW")),
        ({"scheme": "shot"}, (None, False, "AdamW")),
    ],
    ids=str,
)
def test_defaults_follow_the_initial_model_and_yield_to_explicit_keys(short_run_keys, block_weights, keys, expected):
    config = parse_train_config(short_run_keys | {"model": block_weights} | keys)
    for stage in RunInputs.load(config, load_scheme(config)).stages:
        assert (stage.lr0, stage.freeze_bn, stage.optimizer) == pytest.approx(expected)


def test_stored_stage_keeps_its_settings():
    stored = Stage(**Stage(name="stage", streams={"source": 1}, steps=1).model_dump(exclude={"fine_tuning"}))
    assert apply_fine_tuning_defaults(stored, 0.002, is_general=False) == stored


@pytest.mark.usefixtures("stub_report")
def test_short_paper_scheme_keeps_the_accuracy_of_trained_weights(short_run_keys, block_weights, tmp_path):
    start, *_, last = yolonsa.train(**short_run_keys | {"model": block_weights, "project": tmp_path}).stages
    assert last.target.ap50 > start.target.ap50 - 5 > 70
