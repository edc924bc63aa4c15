from collections import Counter

import pytest

from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep.grid import SweepDefinition, assign_controls
from yolonsa.files import find_config_file, list_builtin_configs


def test_layer_lists_of_freeze_are_not_split_into_trials():
    for values in ("2,[2],[0,2]", [2, [2], [0, 2]]):
        assert [trial.config.freeze for trial in list_trials(freeze=values)] == [["0", "1"], ["2"], ["0", "2"]]


def list_trials(**keys):
    return SweepDefinition([{}]).apply_overrides(keys, None).list_trials()


def test_text_and_lists_give_the_same_trials():
    from_text = list_trials(freeze="none, neck+head", seed="0,1", device="0,1", **{"real.steps": "5,9"})
    from_lists = list_trials(
        freeze=["none", ["neck", "head"]], seed=range(2), device=[0, 1], stages={"real": {"steps": (5, 9)}}
    )
    assert from_text == from_lists and len(from_text) == 8
    last = from_text[-1]
    assert last.label == "freeze=neck+head real.steps=9"
    assert (last.config.freeze, last.config.seed, last.config.device) == (["neck", "head"], 1, "0,1")


def test_equivalent_values_give_one_trial():
    assert len(list_trials(freeze="neck+head,head+neck", seed="0,00,default")) == 1


def test_default_leaves_a_key_unset():
    assert [(trial.label, trial.config.samples) for trial in list_trials(samples=[10, None])] == [
        ("samples=10", 10),
        ("default", None),
    ]


def test_paths_are_absolute_may_contain_commas_and_have_short_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/best.pt", "b/best.pt", "site, north/1.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    first, second = list_trials(model="a/best.pt,b/best.pt", target="site, north")
    assert (first.label, second.config.model) == ("model=a/best.pt", str(tmp_path / "b/best.pt"))
    assert first.config.target == str(tmp_path / "site, north")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": "0,,1"}, "seed= has an empty value"),
        ({"seed": []}, "seed= has an empty value"),
        ({"samples": "10,many"}, "samples=many"),
        ({"seed": range(10**12)}, "limit is 1 to 1,000"),
        ({"seed": range(500), "samples": range(1, 500), "shots": range(500)}, "124,750,000 trials"),
    ],
)
def test_invalid_values_are_rejected(keys, message):
    with pytest.raises(YolonsaError, match=message):
        list_trials(**keys)


def test_control_differs_in_one_key():
    trials = list_trials(samples="10,20", scheme="ycvr,ycsvr", seed="0,1")
    assert assign_controls(trials, None) == {
        "ycsvr samples=10": "ycvr samples=10",
        "ycsvr samples=20": "ycvr samples=20",
    }
    by_size = {"ycvr samples=10": "ycvr samples=20", "ycsvr samples=10": "ycsvr samples=20"}
    assert assign_controls(trials, "20") == assign_controls(trials, "samples=20") == by_size
    with pytest.raises(YolonsaError, match="Did you mean 'scheme=ycsvr'"):
        assign_controls(trials, "scheme=ycsv")
    with pytest.raises(YolonsaError, match="matches several keys"):
        assign_controls(list_trials(samples="5,10", shots="5,10"), "5")


def test_settings_that_each_change_one_key_are_all_compared_with_the_first():
    changes = SweepDefinition([{}, {"mosaic": ["0"]}, {"relight": ["0"]}, {"batch": ["8"]}]).list_trials()
    assert assign_controls(changes, None) == dict.fromkeys(["mosaic=0", "relight=0", "batch=8"], "default")


def test_table_1_has_the_papers_rows_and_can_be_narrowed():
    definition = SweepDefinition.load(find_config_file("sweep", "vwppe-table1"))
    scheme_counts = Counter(
        trial.config.scheme for trial in definition.apply_overrides({"seed": "0"}, None).list_trials()
    )
    assert scheme_counts == {"yr": 1, "yvr": 2, "ycvr": 3, "ycsvr": 3, "ycmvr": 2, "ycmsvr": 2}
    narrowed = definition.apply_overrides({"scheme": "ycsvr,yr", "seed": "7"}, None).list_trials()
    assert [(trial.config.samples, trial.config.seed) for trial in narrowed] == [
        (5000, 7),
        (10000, 7),
        (20000, 7),
        (None, 7),
    ]


@pytest.mark.parametrize("name", list_builtin_configs("sweep"))
def test_builtin_sweeps_reference_builtin_configs_and_round_trip(name, tmp_path):
    definition = SweepDefinition.load(find_config_file("sweep", name))
    for trial in definition.list_trials():
        assert (
            find_config_file("scheme", trial.config.scheme).is_file()
            and find_config_file("data", trial.config.data).is_file()
        )
    definition.save(tmp_path / "sweep.yaml")
    assert SweepDefinition.load(tmp_path / "sweep.yaml") == definition


@pytest.mark.parametrize(
    ("content", "message"),
    [("format: 2", "format 2"), ("grids: [yr]", "'grids' must be"), ("cluster: host:1", "on the command line")],
)
def test_invalid_sweep_files_are_rejected(content, message, tmp_path):
    (tmp_path / "custom.yaml").write_text(content)
    with pytest.raises(YolonsaError, match=message):
        SweepDefinition.load(tmp_path / "custom.yaml")
