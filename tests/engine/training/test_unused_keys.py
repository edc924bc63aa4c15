"""Every accepted key of a stage changes the weights, and a key that cannot is refused."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import yaml

import yolonsa
from yolonsa import YolonsaError
from yolonsa.config import FoundationConfig, StageConfig, parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.labellers.foundation_features import FeatureExtractor
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.pipeline.stages import create_stage_kind
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import StageTrainer
from yolonsa.schemes import load_scheme

AUGMENTATION_KEYS = {"fliplr": 0, "scale": 0, "hsv_h": 0, "hsv_s": 0, "hsv_v": 0}
AUGMENTATION_KEYS |= {"flipud": 0.5, "degrees": 30, "translate": 0.1}
ALL_VIEWS = {"streams": {"source": 1, "unlabelled": 1}, "views": "plain+heavy+light", "lid_share": 1}
HEAVY_VIEW = {"streams": {"source": 1}, "views": "heavy"}
# A numeric key that is not listed is halved, or set to 0.5 from 0, so a new one is tested without an entry.
OTHER_VALUES = AUGMENTATION_KEYS | {
    **{"epochs": 0.8, "steps": 3, "batch": 6, "optimizer": "SGD", "lr0": 0.1, "warmup": 1, "warmup_epochs": 5},
    **{"ema": 0.5, "ema_span": 1, "close_mosaic": 2, "crop": 0.5, "relight": 1, "paste": 1, "lid_scale": 1.2},
    **{"texture_window": 3, "texture_bounds": "0.5+0.9", "texture_weights": "1+0.5+0.1", "peak_window": 1},
    **{"insd_nodes": 2, "insd_negatives": 1, "pseudo_conf": 0.99, "pseudo_band": 1, "max_det": 1, "lid_share": 0.5},
    **{"lid_formula": "paper", "insd_window": 3},
}
HEAVY_VIEW_KEYS = ["crop", "cos_lr", "warmup_epochs"]  # they need a stage without a light view, or a third step
# These need another model, optimiser, device or stage. The tests of those parts cover their effects.
REFUSED_KEYS = {"lid_instances": 0.5, "sgd_loss": "mean", "foundation_rescore": True}
OTHER_CONTEXT_KEYS = {"batch_memory", *HEAVY_VIEW_KEYS, *REFUSED_KEYS, *FoundationConfig.model_fields}


@pytest.fixture(scope="module")
def create_context(block_dataset, block_weights, tmp_path_factory):
    """A function of a stage's keys and the user's keys. The data and the model are read once."""
    path = tmp_path_factory.mktemp("scheme") / "scheme.yaml"
    run_keys = {"data": block_dataset / "data.yaml", "model": block_weights, "imgsz": 96, "amp": False, "shots": 0}
    config = parse_train_config(run_keys)
    inputs = RunInputs.load(config, load_scheme(config))

    def create(stage_keys, **keys):
        path.write_text(yaml.safe_dump({"stages": [{"name": "stage", "batch": 4, "steps": 2} | stage_keys]}))
        config = parse_train_config(run_keys | keys | {"scheme": path})
        new_inputs = replace(inputs, config=config, stages=load_scheme(config).stages)
        return RunContext(new_inputs, torch.device("cpu"), DistributedContext(), cache)

    with closing(ImageCache(1)) as cache:
        yield create


def train_weights(context):
    assert not any(context.inputs.find_unused_keys().values())
    stage = create_stage_kind(context.inputs.stages[0], context).create_plan(None, None, 0).stage
    loader, model = context.build_loader(stage, 0), context.inputs.initial_model
    trainer = StageTrainer(model, stage, stage.steps, loader, context.trainer_options, epoch_count=2)
    trainer.train()
    return torch.cat([tensor.flatten() for tensor in trainer.ema.model.state_dict().values()])


def select_other_value(key):
    default = StageConfig.model_fields[key].default
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    return not default if isinstance(default, bool) else default / 2 if default else 0.5


@pytest.mark.parametrize(
    ("stage_keys", "keys"),
    [
        (ALL_VIEWS, sorted(StageConfig.model_fields.keys() - OTHER_CONTEXT_KEYS)),
        (HEAVY_VIEW | {"steps": 3}, [*AUGMENTATION_KEYS, *HEAVY_VIEW_KEYS]),
    ],
    ids=["all views", "heavy view"],
)
def test_every_accepted_key_changes_the_weights(create_context, stage_keys, keys):
    stage_keys = stage_keys | {"pseudo_conf": 0.8, "pseudo_band": 0.1}
    baseline = train_weights(create_context(stage_keys))
    assert torch.equal(baseline, train_weights(create_context(stage_keys, workers=0)))
    weights = {key: train_weights(create_context(stage_keys, **{key: select_other_value(key)})) for key in keys}
    assert [key for key in keys if torch.equal(weights[key], baseline)] == []


def test_augmentation_keys_reach_relighting_and_pasting(create_context):
    def load_images(**keys):
        context = create_context(HEAVY_VIEW, **keys)
        return context.build_loader(context.inputs.stages[0], 0).get_batch(0).images

    assert not torch.equal(load_images(relight=1), load_images())
    assert torch.equal(load_images(relight=1, hsv_h=0, hsv_s=0, hsv_v=0), load_images())
    for key in ("scale", "hsv_v"):
        assert not torch.equal(load_images(paste=1), load_images(paste=1, **{key: 0}))


def test_augmentation_keys_change_the_labellers_cached_views(create_context, tiny_vit_directory):
    def load_features(**keys):
        stage_keys = ALL_VIEWS | {"views": "heavy", "trains": "labeller", "foundation": str(tiny_vit_directory)}
        context = create_context(stage_keys, **keys)
        return FeatureExtractor(context.inputs.stages[0], context.labeller_context).load_view_chunks([0])[0].features

    baseline = load_features()
    assert [key for key, value in AUGMENTATION_KEYS.items() if load_features(**{key: value}).equal(baseline)] == []


@pytest.mark.parametrize(
    ("stage_keys", "keys"),
    [
        *((ALL_VIEWS, {key: value}) for key, value in REFUSED_KEYS.items()),
        (HEAVY_VIEW, {"lid": 0.5}),
        (HEAVY_VIEW, {"stage.pseudo_conf": "0.5"}),
        (HEAVY_VIEW, {"stage.labellers": "initial"}),
        (HEAVY_VIEW, {"hid_scale": 2.5, "scale": 0.1}),
        (HEAVY_VIEW, {"close_mosaic": 2.5, "mosaic": 0}),
        (HEAVY_VIEW, {"lr0": 0.1, "stage.lr0": 0.2}),
        (HEAVY_VIEW, {"sampling": "random"}),
        ({"streams": {"unlabelled": 1}}, {"paste": 0.5}),
        ({"streams": {"unlabelled": 1}, "views": "light"}, {"degrees": 5.5}),
    ],
    ids=str,
)
def test_key_that_no_stage_uses_is_named(create_context, stage_keys, keys):
    (message,) = filter(None, create_context(stage_keys, **keys).inputs.find_unused_keys().values())
    assert message.startswith("{}={} has no effect".format(*next(iter(keys.items()))))


def test_unused_key_is_refused_before_anything_is_written(short_run_keys, tmp_path):
    keys = short_run_keys | {"project": tmp_path}
    with pytest.raises(YolonsaError, match=r"^refine\.steps=2 has no effect: .* the stages are source, adapt\."):
        yolonsa.train(**keys | {"scheme": "auto", "refine.steps": 2})
    with pytest.raises(YolonsaError, match=r"^lid=0\.5 has no effect on the stages \(.*\): it needs a light view"):
        yolonsa.compare(**keys | {"scheme": "ycvr,source"}, lid="0,0.5")
    assert not list(tmp_path.iterdir())
