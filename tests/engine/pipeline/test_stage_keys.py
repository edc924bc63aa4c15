"""A stage's key changes with exactly the inputs that the stage uses."""

from types import SimpleNamespace

import pytest

from yolonsa.config import parse_train_config
from yolonsa.engine.pipeline import stage_keys
from yolonsa.engine.pipeline.stages import STAGE_KINDS
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION
from yolonsa.schemes import Stage, load_scheme

ALL_STREAMS = {"source", "labelled", "unlabelled"}
# fmt: off
DEFAULTS_BY_ALGORITHM_VERSION = {4: {
    "batch": 16, "optimizer": "AdamW", "lr0": None, "lrf": 0.02, "lr_scale": 1, "backbone_lr": 1, "freeze_stem": False,
    "momentum": 0.9, "weight_decay": 0.0005, "warmup": 0.03, "ema": None, "ema_span": 0.05, "mosaic": 1, "focus": 0.5,
    "relight": 0, "scale": 0.5, "fliplr": 0.5, "hsv_h": 0.015, "hsv_s": 0.7, "hsv_v": 0.4, "hid": 1, "hid_scale": 3.5,
    "hid_flip": True, "hid_colour": 1, "lid": 1, "lid_external": 1, "lid_internal": 0.01, "lid_instances": 1,
    "lid_share": 0.25, "lid_scale": 1.5, "lid_shift": 0.25, "lid_colour": 0.5, "texture_window": 5,
    "texture_bounds": [1.3, 1.6], "texture_weights": [0, 0.1, 1], "peak_window": 7, "insd": 0.2, "insd_nodes": 16,
    "insd_negatives": 2, "insd_temperature": 1, "information": 0, "pseudo_conf": None, "pseudo_band": 0.5,
    "pseudo_soft": False, "foundation": None, "foundation_views": None, "foundation_photos": None,
    "foundation_rescore": True, "foundation_gb": 8, "views": ["plain"], "trains": "detector", "labels": "teacher",
    "freeze": [], "anchored": True, "lid_formula": "normalised", "insd_window": 1,
}}
# fmt: on


def compute_keys(unlabelled_fingerprint="", stage_class=Stage, **keys):
    config = parse_train_config(keys)
    fingerprints = dict.fromkeys(["source", "labelled", "source val", "target val"], "")
    stages = load_scheme(config).select_stages(ALL_STREAMS)
    inputs = SimpleNamespace(
        config=config,
        composites_renders=lambda stage: False,
        stages=[stage_class(**stage.dump_explicit_values()) for stage in stages],
        initial_model=SimpleNamespace(state_dict=dict, names=["car"]),
        compute_fingerprints=lambda: fingerprints | {"unlabelled": unlabelled_fingerprint},
    )
    return stage_keys.compute_stage_keys(inputs)


def count_equal_keys(first_keys, second_keys):
    return sum(first == second for first, second in zip(first_keys, second_keys, strict=True))


@pytest.mark.parametrize(
    ("scheme", "overrides", "unchanged_count"),
    [
        ("nsa", {"lid_internal": 1}, 1),
        ("nsa", {"hid_scale": 3}, 1),
        ("nsa", {"pseudo_band": 0.9}, 2),
        ("nsa", {"foundation_views": 8}, 3),
        ("nsa", {"s2.hsv_h": 0.015}, 1),
        ("nsa", {"s1.hid_colour": 0}, 3),
        ("nsa", {"s3.labels": "teacher", "lrf": 0.02}, 3),
        ("nsa", {"s2.epochs": 3}, 1),
        ("nsa", {"lr0": 0.1}, 0),
        ("nsa", {"seed": 1}, 0),
        ("nsa-paper", {"s3.ema_span": 0.5}, 3),
        ("oracle", {"relight": 1}, 1),
        ("auto", {"foundation_rescore": False}, 1),
        ("auto", {"labeller.pseudo_band": 0.9, "labeller.freeze": "head"}, 4),
        ("auto", {"refine.labels": "labeller"}, 3),
    ],
)
def test_setting_changes_keys_from_first_stage_that_uses_it(scheme, overrides, unchanged_count):
    assert count_equal_keys(compute_keys(scheme=scheme), compute_keys(scheme=scheme, **overrides)) == unchanged_count


def test_time_overrides_epochs_only_in_detector_stages():
    keys = compute_keys(time=1)
    assert compute_keys(time=1, **{"adapt.epochs": 1}) == keys != compute_keys(time=2)
    assert count_equal_keys(compute_keys(time=1, **{"labeller.epochs": 1}), keys) == 1


def test_relit_stage_depends_on_target_images():
    assert compute_keys("a", scheme="source") == compute_keys("b", scheme="source")
    assert compute_keys("a", scheme="source", relight=1) != compute_keys("b", scheme="source", relight=1)


def test_algorithm_version_changes_every_key(monkeypatch):
    keys = compute_keys()
    monkeypatch.setattr(stage_keys, "ALGORITHM_VERSION", ALGORITHM_VERSION + 1)
    assert count_equal_keys(compute_keys(), keys) == 0


def test_new_setting_at_its_default_changes_no_key():
    class ExtendedStage(Stage):
        occlusion: float = 0.0

        @property
        def view_keys(self):
            return super().view_keys | {"occlusion"}

    assert compute_keys(stage_class=ExtendedStage) == compute_keys()


def test_every_stage_key_belongs_to_a_hashed_group():
    values = {"name": "all", "streams": dict.fromkeys(ALL_STREAMS, 1), "views": "plain+heavy+light", "relight": 1}
    used_keys = set().union(
        *(kind.select_used_keys(Stage(**values, trains=name, steps=1)) for name, kind in STAGE_KINDS.items())
    )
    length_and_selection_keys = {"epochs", "steps", "share", "when", "unless", "assignments", "fine_tuning"}
    assert Stage.model_fields.keys() - used_keys == length_and_selection_keys


def test_changed_default_requires_new_algorithm_version():
    """Keys omit default values, so a changed default would otherwise reuse stages trained with the old one."""
    expected = DEFAULTS_BY_ALGORITHM_VERSION[ALGORITHM_VERSION]
    assert {key: Stage.model_fields[key].default for key in expected} == expected
