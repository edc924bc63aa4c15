"""Every key of the installed Ultralytics works or gets one line of advice, and no error exposes pydantic."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

import yolonsa
from yolonsa import YolonsaError, api
from yolonsa.cli import VERBS, main
from yolonsa.config import TrainConfig
from yolonsa.config.ultralytics_keys import ALL_VERBS, RULES
from yolonsa.datasets.data_file import DataFile
from yolonsa.datasets.domain_config import DomainConfig
from yolonsa.schemes import SchemeFile, Stage

DEFAULTS = yaml.safe_load((Path(find_spec("ultralytics").origin).parent / "cfg/default.yaml").read_bytes())
TABLE_KEYS = {key for rule in RULES for key in rule.keys.split()}
KEYS_OUTSIDE_DEFAULTS = {"half", "keras", "stream", "save_dir", "augmentations"}  # Ultralytics accepts them too
INTERNAL_TEXT = re.compile(r"pydantic|Input should|Value error|[a-z]Config|config=|SchemeFile|DataFile|BaseModel|\n")
INVALID_VALUES = [None, "?", -7.5, 10**400, True, [], [None], [[1]], {}, {1: [2]}, {"a": {"b": None}}]


def list_required_keys(verb):
    return {key: "best.pt" for key, field in VERBS[verb].model_fields.items() if field.is_required()}


def get_error(config_class, keys):
    try:
        config_class.model_validate(keys).dump_explicit_values()
    except YolonsaError as error:
        return str(error)
    return ""


def test_every_ultralytics_key_is_a_field_or_a_row():
    """After an upgrade of Ultralytics, implement each new key or add it to `RULES`."""
    fields = {key for verb in ALL_VERBS.split() for key in VERBS[verb].model_fields}
    assert DEFAULTS.keys() - fields - TABLE_KEYS == set()
    assert TABLE_KEYS - DEFAULTS.keys() <= KEYS_OUTSIDE_DEFAULTS


def test_key_has_one_row_for_a_verb():
    pairs = [(verb, key) for rule in RULES for verb in rule.verbs.split() for key in rule.keys.split()]
    assert len(pairs) == len(set(pairs))


@pytest.mark.parametrize("verb", ALL_VERBS.split())
def test_every_ultralytics_key_is_accepted_or_answered_by_name(verb):
    for key, default in DEFAULTS.items():
        for value in (default, str(default), "17.5"):
            message = get_error(VERBS[verb], list_required_keys(verb) | {key: value})
            assert not message or (message.startswith(f"{key}=") and len(message) < 200) or key == "freeze", message


@pytest.mark.parametrize(
    ("verb", "keys", "expected"),
    [
        ("train", {"optimizer": "adamw", "mixup": "0.0", "box": 7.5, "project": None}, {"optimizer": "AdamW"}),
        ("train", {"batch": "-1", "task": "detect", "mode": "train", "exist_ok": True}, {"batch_memory": 0.6}),
        ("train", {"batch": 0.8, "device": "[0,1]"}, {"batch_memory": 0.8, "device": "0,1"}),
        ("export", {"half": "True"}, {"quantize": 16}),
        ("export", {"half": True, "int8": True}, {"int8": True}),
        ("val", {"plots": "False", "iou": None, "mixup": 0}, {}),
        ("predict", {"show": False, "augment": "False", "verbose": False}, {"verbose": False}),
    ],
)
def test_habitual_keys_are_converted_or_dropped_silently(verb, keys, expected, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    required = list_required_keys(verb)
    assert VERBS[verb](**required, **keys).dump_explicit_values() == required | expected
    assert not caplog.messages


def test_key_that_changes_no_result_gives_one_warning(caplog):
    assert TrainConfig(cache=False).dump_explicit_values() == {}
    assert caplog.messages == ["cache=False is ignored: set cache_gb=0 to disable the image cache."]


@pytest.mark.parametrize(
    "command", ["detect train epochs=2", "task=detect mode=train epochs=2", "train detect epochs=2"]
)
def test_task_and_mode_select_the_verb(command, monkeypatch):
    calls = []
    monkeypatch.setattr(api, "train", lambda **keys: calls.append(TrainConfig(**keys).dump_explicit_values()))
    assert main(command.split()) == 0 and calls == [{"epochs": 2}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("config_class", "valid_keys"),
    [
        *((config_class, list_required_keys(verb)) for verb, config_class in VERBS.items() if verb != "sweep"),
        (Stage, {"name": "one", "streams": {"source": 1}, "steps": 1}),
        (SchemeFile, {"stages": [{}]}),
        (DataFile, {"names": ["car"]}),
        (DomainConfig, {}),
    ],
)
def test_invalid_values_give_one_line_without_internal_names(config_class, valid_keys):
    for key in [*config_class.model_fields, 7, "real.epochs"]:
        for value in INVALID_VALUES:
            message = get_error(config_class, valid_keys | {key: value})
            assert not INTERNAL_TEXT.search(message) and "another value" not in message, (key, value)


def test_misused_function_names_no_class():
    with pytest.raises(YolonsaError, match=r"yolonsa\.train takes keyword arguments only"):
        yolonsa.train("demo.yaml")
    with pytest.raises(YolonsaError, match=r"expected instances of yolonsa\.Callback"):
        yolonsa.train(callbacks=[print])
