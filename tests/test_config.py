from pathlib import Path

import pytest

from yolonsa import YolonsaError
from yolonsa.cli import VERBS
from yolonsa.config import StageConfig, TrainConfig, ValConfig, parse_train_config


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("imgsz", "384", 384),
        ("lr0", "1e-3", 0.001),
        ("pretrained", "False", False),
        ("shots", "0", 0),
        ("shots", "None", None),
        ("resume", "true", True),
        ("resume", "runs/train2", "runs/train2"),
        ("device", 0, "0"),
        ("device", [0, 1], "0,1"),
        ("data", Path("cars.yaml"), "cars.yaml"),
        ("freeze", "Head+backbone", ["backbone", "head"]),
        ("freeze", ["neck"], ["neck"]),
        ("freeze", "none", []),
        ("freeze", "3", ["0", "1", "2"]),
        ("freeze", [3], ["3"]),
        ("freeze", "[0, 23.cv2]", ["0", "23.cv2"]),
        ("optimizer", "sgd", "SGD"),
        ("freeze", "None", []),
        ("texture_bounds", "1.2+2", [1.2, 2]),
    ],
)
def test_value_is_parsed_and_round_trips(key, value, expected):
    config = parse_train_config({key: value})
    assert config.dump_explicit_values() == {key: expected}
    assert parse_train_config(config.dump_explicit_values()) == config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("imgsz", "32"),
        ("imgsz", "640,480"),
        ("batch", "-2"),
        ("epochs", "0"),
        ("time", "inf"),
        ("lr0", "nan"),
        ("mosaic", "1.5"),
        ("optimizer", "Lion"),
        ("texture_bounds", "2+1"),
        ("texture_weights", "0+1"),
    ],
)
def test_invalid_value_raises_one_line_error_naming_the_key(key, value):
    with pytest.raises(YolonsaError, match=rf"^[^\n]*{key}[^\n]*$"):
        parse_train_config({key: value})


def test_stage_keys_keep_the_order_of_their_groups():
    first_keys = ["epochs", "mosaic", "scale", "hid", "lid", "information", "pseudo_conf", "foundation"]
    assert [key for key in StageConfig.model_fields if key in first_keys] == first_keys


def test_missing_key_error_includes_its_description():
    with pytest.raises(YolonsaError, match="model= is required: trained weights"):
        ValConfig()


def test_dotted_keys_are_nested_by_stage():
    stages = {"real": {"steps": 3}}
    config = TrainConfig(**{"real.lr0": "0.1", "virtual.epochs": "2", "stages": stages, "epochs": 5})
    assert config.stages == {"real": {"steps": 3, "lr0": "0.1"}, "virtual": {"epochs": "2"}}
    assert config.epochs == 5
    assert stages == {"real": {"steps": 3}}


@pytest.mark.parametrize("verb", VERBS)
def test_every_key_has_a_description(verb):
    assert not [key for key, _, description in VERBS[verb].list_help_rows() if not description]
