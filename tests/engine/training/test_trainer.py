"""The step loop, with injected faults."""

import math
from contextlib import closing
from copy import deepcopy

import pytest
import torch
import yaml
from ultralytics.utils.torch_utils import one_cycle

from yolonsa import YolonsaError
from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.inference.predictor import evaluate_detector
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.recovery import build_recovery_callbacks
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback
from yolonsa.schemes import load_scheme

SELF_TRAINING = {"streams": {"unlabelled": 1}, "lr0": 1e-4, "ema": 0.5, "mosaic": 0, "scale": 0.1, "batch": 2}


@pytest.fixture
def build_trainer(block_dataset, block_weights, tmp_path):
    with closing(ImageCache(1)) as cache:

        def build(steps, model=block_weights, epoch_count=None, **keys):
            stage = {"name": "stage", "streams": {"source": 1}, "steps": steps, "batch": 4, "freeze_stem": False} | keys
            (tmp_path / "scheme.yaml").write_text(yaml.safe_dump({"stages": [stage]}))
            run = {"data": block_dataset / "data.yaml", "model": model, "scheme": tmp_path / "scheme.yaml"}
            config = parse_train_config(run | {"imgsz": 64, "amp": False})
            inputs = RunInputs.load(config, load_scheme(config))
            context, (stage,) = RunContext(inputs, torch.device("cpu"), DistributedContext(), cache), inputs.stages
            trainer = StageTrainer(
                inputs.initial_model,
                stage,
                steps,
                context.build_loader(stage, 0),
                context.trainer_options,
                epoch_count=epoch_count,
            )
            trainer.inputs = inputs
            trainer.callbacks += build_recovery_callbacks(trainer)
            return trainer

        yield build


def run_after_each_step(trainer, action):
    callback = TrainerCallback()
    callback.on_step_end = lambda _: action()
    trainer.callbacks.append(callback)


def compute_teacher_ap50(trainer):
    return evaluate_detector(trainer.ema.model, trainer.inputs.splits.val["target"], 64, "coco").score.ap50


def list_part_tensors(detector, part):
    return torch.nn.ModuleList(detector.parts()[part]).state_dict().values()


def inject_nan(trainer, steps, location):
    """At `steps`, inject NaN into the loss, or into the activations and hence BatchNorm's statistics."""
    run, losses = trainer.criterion.run_student, trainer.model.losses

    def get_factor():
        return math.nan if trainer.step in steps else 1

    if location == "loss":
        trainer.model.losses = lambda *arguments: {
            name: value * get_factor() for name, value in losses(*arguments).items()
        }
    else:
        trainer.criterion.run_student = lambda images: run(images * get_factor())


@pytest.mark.parametrize("frozen", ["backbone", "neck", "head"])
def test_frozen_part_is_unchanged_in_student_and_teacher(frozen, build_trainer):
    trainer = build_trainer(3, freeze=frozen, weight_decay=0.1, ema=0.3)
    start = deepcopy(trainer.inputs.initial_model)
    trainer.train()
    for part in start.parts():
        for model in (trainer.model, trainer.ema.model):
            assert all(
                map(torch.equal, list_part_tensors(start, part), list_part_tensors(model, part), strict=True)
            ) == (part == frozen)
        assert all(
            map(
                torch.equal,
                list_part_tensors(start, part),
                list_part_tensors(trainer.inputs.initial_model, part),
                strict=True,
            )
        )


@pytest.mark.parametrize(("frozen", "has_backward"), [("backbone", False), ("neck", True)])
def test_frozen_backbone_has_no_backward_pass(frozen, has_backward, build_trainer):
    trainer, recorded = build_trainer(1, freeze=frozen, views=["light", "heavy"]), []
    for layer in trainer.model.parts()["backbone"]:
        layer.register_forward_hook(lambda _, __, output: recorded.append(output.grad_fn is not None))
    trainer.train()
    assert set(recorded) == {has_backward}


def test_layer_indices_freeze_those_layers_only(build_trainer):
    trainer = build_trainer(1, freeze=[0, 2, "6.cv2"])
    names = [name for name, parameter in trainer.model.network.model.named_parameters() if not parameter.requires_grad]
    assert {name[:5] for name in names} - {"6.dfl"} == {"0.con", "0.bn.", "2.con", "2.bn.", "6.cv2"}
    for freeze, message in ((7, "no trainable parameters"), ([7], "no layer 7. Its layers are 0 to 6")):
        with pytest.raises(YolonsaError, match=message):
            build_trainer(1, freeze=freeze)


def test_epoch_keys_set_the_warmup_and_the_end_of_mosaic(build_trainer):
    trainer, mosaics = (
        build_trainer(8, epoch_count=4, lr0=0.01, lrf=0.1, cos_lr=True, warmup_epochs=2, close_mosaic=1),
        [],
    )
    run_after_each_step(trainer, lambda: mosaics.append(trainer.criterion.stage.mosaic))
    trainer.train()
    expected = [0.01 * min(1, (step + 1) / 4) * one_cycle(1, 0.1, 8)(step) for step in range(8)]
    assert [row["lr"] for row in trainer.rows] == pytest.approx(expected)
    assert mosaics == [1] * 6 + [0] * 2


@pytest.mark.parametrize(("sgd_loss", "factor", "nesterov"), [("sum", 4, True), ("mean", 1, False), (None, 1, False)])
def test_sgd_step_matches_reference_update(sgd_loss, factor, nesterov, build_trainer, monkeypatch):
    """Ultralytics multiplies the loss by the batch size, and uses Nesterov momentum. Clipping would hide the factor."""
    monkeypatch.setattr("yolonsa.engine.training.trainer.MAX_GRADIENT_NORM", math.inf)
    trainer = build_trainer(1, optimizer="SGD", sgd_loss=sgd_loss, lr0=0.01, weight_decay=0)
    parameter, gradients = next(trainer.model.parameters()), []
    trainer.criterion.register_forward_hook(
        lambda _, __, terms: gradients.extend(torch.autograd.grad(sum(terms.values()), parameter, retain_graph=True))
    )
    initial = parameter.detach().clone()
    trainer.train()
    torch.testing.assert_close(parameter.detach(), initial - 0.01 * factor * (1 + 0.9 * nesterov) * gradients[0])


def test_learning_rate_follows_schedule_with_backbone_factor(build_trainer):
    trainer, rates = build_trainer(10, lr0=0.02, lr_scale=0.5, warmup=0.2, lrf=0.5, backbone_lr=0.1), []
    first = next(trainer.model.parameters())
    (backbone,) = (
        group for group in trainer.optimizer.param_groups if any(parameter is first for parameter in group["params"])
    )
    run_after_each_step(trainer, lambda: rates.append(backbone["lr"]))
    trainer.train()
    expected = [0.005, *(0.01 * (1 - 0.05 * step) for step in range(1, 10))]
    assert [row["lr"] for row in trainer.rows] == pytest.approx(expected)
    assert rates == pytest.approx([0.1 * rate for rate in expected])


@pytest.mark.parametrize(
    ("optimizer", "trained", "parts"),
    [("auto", True, set()), ("Muon", True, {"neck", "head"}), ("auto", False, {"backbone", "neck", "head"})],
)
def test_muon_excludes_pretrained_layers(optimizer, trained, parts, build_trainer, block_weights, tiny_model):
    trainer = build_trainer(1, block_weights if trained else tiny_model, optimizer=optimizer)
    muon_parameters = {
        parameter for group in trainer.optimizer.param_groups if group["muon"] for parameter in group["params"]
    }
    part_parameters = {
        part: set(torch.nn.ModuleList(modules).parameters()) for part, modules in trainer.model.parts().items()
    }
    assert {part for part, parameters in part_parameters.items() if parameters & muon_parameters} == parts


def test_muon_resumes_exactly(build_trainer):
    uninterrupted, stopped, resumed = (build_trainer(4, optimizer="Muon") for _ in range(3))
    uninterrupted.train()
    run_after_each_step(stopped, lambda: setattr(stopped, "stop", stopped.step == 2))
    stopped.train()
    resumed.load_state_dict(deepcopy(stopped.state_dict()))
    resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("location", ["loss", "activations"])
@pytest.mark.parametrize(("step", "optimizer"), [(0, "AdamW"), (3, "AdamW"), (7, "AdamW"), (3, "Muon")])
def test_non_finite_step_restores_finite_weights_and_adds_note(location, step, optimizer, build_trainer):
    trainer = build_trainer(8, lr0=1e-4, optimizer=optimizer, streams={"source": 1, "unlabelled": 1})
    trainer.interval_steps = 3
    inject_nan(trainer, {step}, location)
    trainer.train()
    assert trainer.step == 8
    assert ["NaN" in note for note in trainer.notes] == [True]
    moments = [value for state in trainer.optimizer.state.values() for value in state.values()]
    tensors = [*trainer.criterion.state_dict().values(), *trainer.ema.model.state_dict().values(), *moments]
    assert all(tensor.isfinite().all() for tensor in tensors)
    assert compute_teacher_ap50(trainer) > 80


@pytest.mark.parametrize("steps", [2, 20])
def test_persistent_non_finite_loss_raises(steps, build_trainer):
    trainer = build_trainer(steps)
    inject_nan(trainer, range(steps), "loss")
    with pytest.raises(YolonsaError, match=r"non-finite loss in \d consecutive intervals"):
        trainer.train()


@pytest.mark.parametrize("enabled", [False, True])
def test_training_preserves_deterministic_mode(enabled, build_trainer):
    torch.use_deterministic_algorithms(enabled)
    try:
        build_trainer(2).train()
        assert torch.are_deterministic_algorithms_enabled() == enabled
    finally:
        torch.use_deterministic_algorithms(False)


def test_gradient_norm_is_clipped(build_trainer):
    trainer, norms = build_trainer(2, optimizer="AdamW"), []
    losses = trainer.model.losses
    trainer.model.losses = lambda *arguments: {name: 1e4 * value for name, value in losses(*arguments).items()}

    def record_norm(*_):
        gradients = [parameter.grad for parameter in trainer.model.parameters() if parameter.grad is not None]
        norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    trainer.optimizer.register_step_pre_hook(record_norm)
    trainer.train()
    assert norms == pytest.approx([10, 10], rel=1e-3)


def test_healthy_self_training_completes(build_trainer):
    trainer = build_trainer(50, **SELF_TRAINING)
    trainer.train()
    assert trainer.state_dict()["health"]["peak"] > 0
    assert (trainer.step, trainer.notes) == (50, [])
    assert trainer.rows[-1]["pseudo_labels"] > 1
    assert compute_teacher_ap50(trainer) > 80


@pytest.mark.parametrize("steps", [200, 70], ids=["early", "near the last step"])
def test_collapse_stops_stage_and_restores_healthy_teacher(steps, build_trainer):
    trainer = build_trainer(steps, **SELF_TRAINING)

    def suppress_class_scores():
        if trainer.step >= 40:
            for branch in trainer.model.head.cv3:
                branch[-1].bias.data -= 0.5

    run_after_each_step(trainer, suppress_class_scores)
    trainer.train()
    assert 40 < trainer.step < 150
    assert ["collapsed" in note for note in trainer.notes] == [True]
    assert compute_teacher_ap50(trainer) > 80


def test_freeze_stem_freezes_only_high_resolution_layers(build_trainer):
    trainer = build_trainer(3, freeze_stem=True)
    before = deepcopy(trainer.model)
    trainer.train()
    layers = zip(before.parts()["backbone"], trainer.ema.model.parts()["backbone"], strict=True)
    is_unchanged = [
        [torch.equal(*pair) for pair in zip(a.state_dict().values(), b.state_dict().values(), strict=True)]
        for a, b in layers
    ]
    assert [all(tensors) for tensors in is_unchanged] == [True, True, False, False, False]
    assert [filters for filters, *_ in is_unchanged] == [True, True, True, False, False]


def test_checkpoint_keeps_released_keys_and_restores_callback_state(build_trainer):
    original, resumed = (build_trainer(50, **SELF_TRAINING) for _ in range(2))
    original.interval_steps = 3
    inject_nan(original, {44}, "loss")
    run_after_each_step(original, lambda: setattr(original, "stop", original.step == 46))
    original.train()
    expected = deepcopy(original.state_dict())
    assert expected.keys() == {
        *("student", "teacher", "optimizer", "scaler", "step", "seconds"),
        *("recoveries", "totals", "rows", "notes", "health", "healthy"),
    }
    assert expected["recoveries"] == 1 and expected["totals"] and expected["notes"]
    assert expected["health"].keys() == {"first", "peak"} and expected["health"]["peak"] > 0

    resumed.load_state_dict(expected)
    actual = resumed.state_dict()
    for key in ("step", "seconds", "recoveries", "rows", "notes", "health"):
        assert actual[key] == expected[key]
    for key in ("student", "teacher", "totals", "healthy"):
        torch.testing.assert_close(actual[key], expected[key], atol=0, rtol=0)
