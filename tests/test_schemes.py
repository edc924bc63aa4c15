import pytest
import yaml

from yolonsa import YolonsaError
from yolonsa.config import PARTS, parse_train_config
from yolonsa.files import list_builtin_configs
from yolonsa.schemes import Stage, load_scheme

ALL_STREAMS = {"source", "labelled", "unlabelled"}
MINIMAL_STAGE = {"name": "one", "streams": {"source": 1}, "epochs": 1}


def load_with_keys(name, **keys):
    return load_scheme(parse_train_config({"scheme": name, **keys}))


@pytest.fixture
def write_scheme(tmp_path):
    def write_file(*stages, **file_keys):
        (tmp_path / "custom.yaml").write_text(yaml.safe_dump({"stages": list(stages), **file_keys}, sort_keys=False))
        return tmp_path / "custom.yaml"

    return write_file


@pytest.mark.parametrize("name", list_builtin_configs("scheme"))
def test_every_builtin_scheme_accepts_full_data(name):
    scheme = load_with_keys(name)
    assert scheme.description
    for stage in scheme.select_stages(ALL_STREAMS):
        assert sum(stage.compute_stream_batch_sizes(stage.batch).values()) == stage.batch


@pytest.mark.parametrize(
    ("name", "pretrained", "frozen", "carried", "mosaic"),
    [
        ("yr", False, [], PARTS, False),
        ("yvr", False, [], PARTS, False),
        ("ycvr", True, [], PARTS, False),
        ("ycsvr", True, ["head"], PARTS, False),
        ("ycmvr", True, [], PARTS, True),
        ("ycmsvr", True, ["head"], PARTS, True),
        ("backbone-tune", True, ["neck", "head"], PARTS, False),
        ("backbone-transfer", True, [], ["backbone"], False),
    ],
)
def test_paper_schemes_match_their_definitions(name, pretrained, frozen, carried, mosaic):
    scheme = load_with_keys(name)
    expected = [("virtual", ["source"], []), ("real", ["labelled"], frozen)][name == "yr" :]
    assert [(stage.name, list(stage.streams), stage.freeze) for stage in scheme.stages] == expected
    assert (scheme.pretrained, scheme.stages[-1].carry) == (pretrained, list(carried))
    assert {stage.mosaic > 0 for stage in scheme.stages} == {mosaic}


@pytest.mark.parametrize(
    ("name", "streams"),
    [
        ("source", {"source"}),
        ("oracle", {"labelled"}),
        ("nsa", {"source", "unlabelled"}),
        ("nsa-paper", {"source", "unlabelled"}),
        ("shot", {"unlabelled"}),
    ],
)
def test_scheme_requests_only_its_streams(name, streams):
    assert load_with_keys(name).streams == streams


@pytest.mark.parametrize(
    "available_streams",
    [
        "source",
        "labelled",
        "unlabelled",
        "source labelled",
        "source unlabelled",
        "labelled unlabelled",
        " ".join(sorted(ALL_STREAMS)),
    ],
)
@pytest.mark.parametrize("facts", [set(), {"trained"}])
def test_auto_uses_every_available_stream(available_streams, facts):
    available_streams = set(available_streams.split())
    stages = load_with_keys("auto").select_stages(available_streams, facts)
    assert all(stage.freeze_bn == bool(facts) for stage in stages if stage.name not in ("labeller", "shot"))
    assert set().union(*(stage.streams for stage in stages)) == available_streams
    assert set(stages[-1].streams) >= available_streams - {"source"}
    labellers = [stage for stage in stages if stage.trains == "labeller"]
    assert len(labellers) == ("unlabelled" in available_streams and len(available_streams) > 1)
    assert any(stage.labels != "teacher" and "unlabelled" in stage.streams for stage in stages) == bool(labellers)
    if "source" in available_streams:
        assert list(stages[0].streams) == ["source"]


def test_auto_with_only_unlabelled_images_equals_shot():
    (auto,), (shot,) = (load_with_keys(name).select_stages({"unlabelled"}) for name in ("auto", "shot"))
    assert auto.model_dump(exclude={"when", "unless"}) == shot.model_dump(exclude={"when", "unless"})
    assert shot.freeze == ["head"] and shot.information > 0


@pytest.mark.parametrize(
    ("name", "available_streams", "message"),
    [
        ("ycsvr", {"source", "unlabelled"}, "Stage 'real' needs labelled target images"),
        ("nsa", {"source"}, "needs unlabelled target images: give target="),
        ("auto", set(), "nothing to train on"),
    ],
)
def test_missing_data_is_named(name, available_streams, message):
    with pytest.raises(YolonsaError, match=message):
        load_with_keys(name).select_stages(available_streams)


def test_relighting_requires_target_images():
    relit = load_with_keys("source", relight=0.5)
    assert relit.streams == {"source", "unlabelled"}
    with pytest.raises(YolonsaError, match="needs photos"):
        relit.select_stages({"source"})


def test_stage_key_overrides_run_key_and_file(write_scheme):
    path = write_scheme(
        MINIMAL_STAGE | {"lrf": 0.2, "warmup": 0.2}, MINIMAL_STAGE | {"name": "two"}, defaults={"lrf": 0.1, "batch": 4}
    )
    one, two = load_with_keys(path, **{"warmup": "0.3", "two.warmup": "0.4"}).stages
    assert (one.lrf, one.batch, one.warmup) == (0.2, 4, 0.3)
    assert (two.lrf, two.batch, two.warmup) == (0.1, 4, 0.4)


def test_extends_copies_builtin_stage_below_explicit_keys(write_scheme):
    path = write_scheme({"name": "s2", "extends": "nsa", "epochs": 3}, defaults={"hid_scale": 4, "batch": 8})
    assert load_with_keys(path).stages == [load_with_keys("nsa", epochs=3, batch=8).stages[1]]


def test_only_keys_that_the_user_sets_bind_other_views(write_scheme):
    assert not any(stage.bound_keys for stage in load_with_keys("auto").stages)
    stages = load_with_keys("nsa", fliplr=0.5, **{"s3.hsv_h": 0}).stages
    assert [stage.bound_keys for stage in stages] == [[], ["fliplr"], ["fliplr", "hsv_h"]]
    heavy = MINIMAL_STAGE | {"views": ["heavy"], "scale": 0}
    assert load_with_keys(write_scheme(heavy)).stages[0].bound_keys == ["scale"]
    assert load_with_keys(write_scheme(heavy | {"bound_keys": []})).stages[0].bound_keys == []


def test_sgd_follows_ultralytics_except_in_the_paper_scheme_and_stored_plans():
    assert {stage.sgd_loss for stage in load_with_keys("ycvr", optimizer="SGD").stages} == {"sum"}
    assert {stage.sgd_loss for stage in load_with_keys("nsa-paper").stages} == {"mean"}
    assert Stage(**MINIMAL_STAGE, optimizer="SGD").sgd_loss is None


def test_stage_batch_overrides_automatic_batch():
    stages = load_with_keys("ycvr", batch=-1, **{"real.batch": 8}).stages
    assert [(stage.batch, stage.batch_memory) for stage in stages] == [(16, 0.6), (8, None)]


def test_views_accept_plus_separated_text():
    assert load_with_keys("source", **{"source.views": "light+heavy"}).stages[0].views == ["light", "heavy"]


def test_epochs_override_lower_priority_steps(write_scheme):
    path = write_scheme(MINIMAL_STAGE | {"steps": 7}, MINIMAL_STAGE | {"name": "two"})
    assert [stage.steps for stage in load_with_keys(path, **{"epochs": 2, "two.steps": 9}).stages] == [None, 9]
    assert [stage.steps for stage in load_with_keys(path, **{"steps": 5, "two.epochs": 2}).stages] == [5, None]


@pytest.mark.parametrize(
    ("name", "keys", "frozen"),
    [
        ("ycvr", {"freeze": "neck+head"}, [[], ["neck", "head"]]),
        ("ycsvr", {"freeze": "none"}, [[], []]),
        ("ycsvr", {"virtual.freeze": "backbone"}, [["backbone"], ["head"]]),
        ("source", {"freeze": "backbone"}, [["backbone"]]),
        ("ycvr", {"freeze": 2}, [["0", "1"], ["0", "1"]]),
    ],
)
def test_freeze_applies_to_target_stages(name, keys, frozen):
    assert [stage.freeze for stage in load_with_keys(name, **keys).stages] == frozen


@pytest.mark.parametrize(
    ("streams", "batch", "counts"),
    [
        ({"unlabelled": 3, "source": 1}, 16, [("source", 4), ("unlabelled", 12)]),
        ({"unlabelled": 3, "source": 1, "labelled": 1}, 10, [("labelled", 2), ("source", 2), ("unlabelled", 6)]),
        ({"source": 1000, "labelled": 1}, 4, [("labelled", 1), ("source", 3)]),
    ],
)
def test_batch_is_split_by_stream_weights(streams, batch, counts):
    assert list(Stage(**MINIMAL_STAGE | {"streams": streams}).compute_stream_batch_sizes(batch).items()) == counts


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "stages="),
        ([MINIMAL_STAGE | {"extends": "sht"}], "Did you mean 'shot'"),
        ([MINIMAL_STAGE | {"extends": "shot"}], "Unknown stage of scheme shot 'one'"),
        ([MINIMAL_STAGE | {"epoch": 1}], "Did you mean 'epochs'"),
        ([{"name": "one", "epochs": 1}], "streams= is required"),
        ([MINIMAL_STAGE | {"streams": {"target": 1}}], "'source', 'labelled' or 'unlabelled'"),
        ([MINIMAL_STAGE | {"epochs": None}], "has no length"),
        ([MINIMAL_STAGE | {"name": "../one"}], "name="),
        ([MINIMAL_STAGE | {"name": "Best"}], "cannot be named"),
        ([MINIMAL_STAGE, MINIMAL_STAGE | {"name": "ONE"}], "Two stages"),
        ([MINIMAL_STAGE | {"views": ["heavy"], "hid": 0}], "no view"),
        ([MINIMAL_STAGE | {"trains": "labeller"}], "must end with"),
        ([MINIMAL_STAGE | {"streams": {"unlabelled": 1}, "labels": "both"}], "trains: labeller"),
    ],
)
def test_invalid_scheme_file_is_reported(stages, message, write_scheme):
    with pytest.raises(YolonsaError, match=message):
        load_with_keys(write_scheme(*stages)).select_stages(ALL_STREAMS)


@pytest.mark.parametrize(
    ("keys", "span"),
    [({}, 0.05), ({"adapt.labels": "teacher"}, 0.15), ({"adapt.labels": "teacher", "ema_span": 0.05}, 0.05)],
)
def test_pseudo_labelling_teacher_has_longer_default_ema_span(keys, span):
    assert [
        stage.ema_span for stage in load_with_keys("auto", **keys).select_stages(ALL_STREAMS) if stage.name == "adapt"
    ] == [span]
