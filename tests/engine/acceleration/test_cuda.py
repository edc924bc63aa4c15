"""The CUDA path, compared with the CPU path and with eager execution."""

import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
import timm
import torch
from safetensors.torch import save_file

import yolonsa
from yolonsa.adaptation.augmentations.views import (
    AugmentationInput,
    build_heavy_view,
    build_light_view,
    build_plain_view,
)
from yolonsa.adaptation.augmentations.warp import Warp, build_atlas
from yolonsa.adaptation.teacher import list_float_tensors
from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.detectors.loading import load_detector
from yolonsa.detectors.yolo.detector import YoloDetector
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.pipeline.manifest import Manifest
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import StageTrainer
from yolonsa.schemes import load_scheme

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("stub_report"),
]
GPU = "cuda"
SUPERVISED_STAGE = {"streams": {"source": 1}}
ADAPTATION_STAGE = {"streams": {"source": 1, "unlabelled": 1}, "views": ["light", "heavy"], "lid": 1, "insd": 1}
# SGD does not amplify non-deterministic rounding, whereas Adam scales a near-zero gradient to a full step.
STABLE_KEYS = {"amp": False, "optimizer": "SGD", "sgd_loss": "mean", "lr0": 1e-3}


@pytest.fixture
def keys(short_run_keys, block_weights, tmp_path):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield short_run_keys | {"model": str(block_weights), "device": GPU, "amp": True, "project": str(tmp_path)}


@pytest.fixture
def build_trainer(keys, tmp_path):
    def build(stage, **overrides):
        (tmp_path / "scheme.yaml").write_text(json.dumps({"stages": [{"name": "only", "epochs": 1} | stage]}))
        config = parse_train_config(keys | {"scheme": tmp_path / "scheme.yaml"} | overrides)
        inputs = RunInputs.load(config, load_scheme(config))
        context, stage = RunContext(inputs, select_device(config.device), DistributedContext(), cache), inputs.stages[0]
        return StageTrainer(
            inputs.initial_model, stage, stage.steps, context.build_loader(stage, 0), context.trainer_options
        )

    with closing(ImageCache(1)) as cache:
        yield build


def flatten_weights(model):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in list_float_tensors(model)])


@contextmanager
def forbid_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "view", [build_plain_view, build_heavy_view, lambda inputs, stage: build_light_view(inputs, slice(0, 4), stage)]
)
@pytest.mark.parametrize("view_keys", [{}, {"degrees": 90, "flipud": 0.5, "translate": 0.1}], ids=str)
def test_warp_matches_cpu_pixels_and_boxes(build_trainer, view, view_keys):
    trainer = build_trainer(SUPERVISED_STAGE | view_keys, device="cpu", mosaic=0.5)
    batch, batch_shape = trainer.loader.get_batch(0), trainer.loader.batch_shape
    torch.manual_seed(0)
    warp = view(AugmentationInput(build_atlas(batch.images), batch.sizes, batch.boxes, batch_shape), trainer.stage).warp
    gpu_warp = Warp(*(part.to(GPU) for part in vars(warp).values() if part is not None))
    gpu_batch = batch.to(torch.device(GPU))

    pixels = warp.warp_images(build_atlas(batch.images), batch_shape)
    torch.testing.assert_close(
        gpu_warp.warp_images(build_atlas(gpu_batch.images), batch_shape).cpu(), pixels, atol=2e-3, rtol=0
    )
    boxes = warp.transform_boxes(batch.boxes)
    torch.testing.assert_close(
        vars(gpu_warp.transform_boxes(gpu_batch.boxes).to("cpu")), vars(boxes), atol=1e-3, rtol=0
    )
    assert pixels.std() > 0.01 and boxes.objects.any()


@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        (SUPERVISED_STAGE, {}),
        (SUPERVISED_STAGE, {"freeze": "backbone"}),
        (SUPERVISED_STAGE, {"model": "yolo26n.yaml", "imgsz": 128, "steps": 2}),
        (ADAPTATION_STAGE, {}),
    ],
)
def test_replayed_steps_match_eager_steps(build_trainer, monkeypatch, stage, overrides):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graphed = build_trainer(stage, **STABLE_KEYS, **overrides)
    start = {name: value.detach().clone() for name, value in graphed.model.named_parameters()}
    graphed.train()
    assert len(replays) == graphed.steps * (3 if stage is ADAPTATION_STAGE else 2)

    monkeypatch.setattr(YoloDetector, "replayable", False)
    eager = build_trainer(stage, **STABLE_KEYS, **overrides)
    eager.train()
    assert len(replays) == graphed.steps * (3 if stage is ADAPTATION_STAGE else 2)

    for actual, expected in zip(graphed.rows, eager.rows, strict=True):
        terms = [name for name in expected if name.startswith("loss/")]
        assert [actual[name] for name in terms] == pytest.approx([expected[name] for name in terms], rel=0.02, abs=1e-4)
    actual, expected = (
        torch.cat([(value.detach() - start[name]).flatten() for name, value in trainer.model.named_parameters()])
        for trainer in (graphed, eager)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()
    torch.testing.assert_close(
        flatten_weights(graphed.ema.model), flatten_weights(eager.ema.model), atol=1e-3, rtol=1e-2
    )


@pytest.mark.parametrize(
    "stage", [SUPERVISED_STAGE, SUPERVISED_STAGE | {"optimizer": "Muon"}, ADAPTATION_STAGE | {"information": 1}]
)
def test_step_does_not_synchronise_with_device(build_trainer, stage):
    trainer = build_trainer(stage)
    first, second = trainer.loader.iterate_batches(0, 2)
    trainer.train_step(first)
    before = flatten_weights(trainer.ema.model)
    with forbid_synchronisation():
        trainer.train_step(second)
        with pytest.raises(RuntimeError, match="synchroniz"):
            float(trainer.metrics.totals["loss/hid_box" if "views" in stage else "loss/box"])
    assert not torch.equal(flatten_weights(trainer.ema.model), before)
    if "views" in stage:
        assert {"loss/external", "loss/internal", "loss/insd", "pseudo_labels"} <= trainer.metrics.totals.keys()


@pytest.mark.parametrize(
    "stage", [*(SUPERVISED_STAGE | {"optimizer": name} for name in ("AdamW", "SGD", "Muon")), ADAPTATION_STAGE]
)
def test_whole_step_graph_passes_its_comparison_with_eager_mode(build_trainer, monkeypatch, stage):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    trainer = build_trainer(stage, step_graph=True, steps=6)
    trainer.train()
    assert trainer.notes == []
    assert len(replays) == 6  # the first step is eager, and the second is also replayed for the comparison


def test_automatic_batch_is_stored_in_the_plan(keys):
    result = yolonsa.train(**keys | {"batch": -1})
    stages = Manifest.load(result.folder, parse_train_config({})).scheme.stages
    assert [(stage.batch, stage.batch_memory) for stage in stages] == [(8, None)] * 2  # each stream has 9 images


@pytest.mark.parametrize("frozen", ["head", "backbone+neck"])
def test_frozen_parts_stay_bit_identical(keys, hash_weights, frozen):
    weights = yolonsa.train(**keys, freeze=frozen).folder / "weights"
    for part in ("backbone", "neck", "head"):
        assert (hash_weights(weights / "virtual.pt", part) == hash_weights(weights / "real.pt", part)) == (
            part in frozen
        )


def test_resumed_run_matches_uninterrupted_run(keys, monkeypatch, tmp_path):
    keys |= STABLE_KEYS | {"steps": 6, "save_seconds": 0}
    uninterrupted, train_step, executed_steps = yolonsa.train(**keys), StageTrainer.train_step, []

    def interrupt_once(trainer, batch):
        executed_steps.append((trainer.stage.name, trainer.step))
        if len(executed_steps) == 10:
            raise KeyboardInterrupt
        train_step(trainer, batch)

    monkeypatch.setattr(StageTrainer, "train_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        yolonsa.train(**keys, name="stopped")
    resumed = yolonsa.train(resume=tmp_path / "stopped")

    assert executed_steps[10:] == [("real", 3), ("real", 4), ("real", 5)]
    paths = (resumed.weights, uninterrupted.weights, uninterrupted.folder / "weights" / "virtual.pt")
    actual, expected, earlier = (flatten_weights(load_detector(path)[0]) for path in paths)
    assert (actual - expected).norm() < 0.01 * (expected - earlier).norm()


def test_nsa_and_auto_weights_validate_on_cpu(keys, tmp_path):
    (vit := tmp_path / "vit").mkdir()
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), vit / "model.safetensors")
    model_config = {"architecture": "test_vit", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (vit / "config.json").write_text(json.dumps(model_config))
    keys |= {"lr0": 1e-5, "shots": 0}
    nsa = yolonsa.train(**keys | {"scheme": "nsa"})
    auto = yolonsa.train(**keys | {"scheme": "auto", "foundation": vit, "foundation_views": 16})
    assert "labeller" in [stage.name for stage in auto.stages]

    script = (
        "import sys, yolonsa; data, *weights = sys.argv[1:]\n"
        "print(*[yolonsa.val(model=model, data=data).target.ap50 for model in weights])"
    )
    command = [sys.executable, "-c", script, keys["data"], nsa.weights, auto.weights]
    output = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, text=True)
    for result, cpu_ap50 in zip((nsa, auto), map(float, output.splitlines()[-1].split()), strict=True):
        assert not any("NaN" in note for note in result.notes)
        assert cpu_ap50 > 30 and cpu_ap50 == pytest.approx(result.stages[-1].target.ap50, abs=8)


def test_val_scores_match_cpu(keys):
    gpu, cpu = (yolonsa.val(model=keys["model"], data=keys["data"], device=device).target for device in (GPU, "cpu"))
    assert cpu.ap50 > 80
    assert (gpu.ap50, gpu.ap50_95) == pytest.approx((cpu.ap50, cpu.ap50_95), abs=3)
