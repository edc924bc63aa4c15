"""What a whole-step graph needs from a step, on fake tensors, and its bookkeeping, with a simulated capture."""

import sys
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import yolonsa
from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.detectors.loading import build_detector
from yolonsa.engine.acceleration import step_graph
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.training import trainer as trainer_module
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import StageTrainer
from yolonsa.files import list_builtin_configs
from yolonsa.schemes import load_scheme

GPU = torch.device("meta")  # a backward pass on fake CUDA tensors needs a driver


class OperationRecorder(TorchDispatchMode):
    """Lists each operation with its constants, and with the shape and device of each tensor."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "aten":
            described = tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.device), (arguments, keywords))
            self.operations.append(f"{function} {described}")
        return function(*arguments, **keywords or {})


@pytest.fixture
def load_context(short_run_keys, tmp_path):
    build_detector(short_run_keys["model"], ["Blé", "RED"], False).save(weights := tmp_path / "start.pt", 64)

    def load(**keys):
        config = parse_train_config(short_run_keys | {"model": weights, "steps": 6, "shots": 4} | keys)
        return RunContext(RunInputs.load(config, load_scheme(config)), torch.device("cpu"), DistributedContext(), cache)

    with closing(ImageCache(1)) as cache:
        yield load


def record_fake_steps(context, stage, monkeypatch):
    """Return the operations of two steps with other batches and schedule values."""
    loader, model = context.build_loader(stage, 0), context.inputs.initial_model
    batches = [step_graph.pad_to_bucket(loader.get_batch(step)) for step in range(3)]
    options = replace(context.trainer_options, device=GPU, step_graph=True)
    student, teacher = (trainer_module._build_student(model, stage, context.trainer_options) for _ in range(2))
    with FakeTensorMode(allow_non_fake_inputs=True), monkeypatch.context() as patch:
        for module in [*student.modules(), *teacher.modules()]:
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty_like(tensor, device=GPU)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake)
        patch.setattr(trainer_module, "_build_student", lambda *_: student)
        patch.setattr("yolonsa.adaptation.teacher.deepcopy", lambda _: teacher)
        patch.setattr("torch.autocast", lambda *_, **__: nullcontext())
        patch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
        patch.setattr(torch, "_fused_sgd_", lambda *_, **__: None)  # it has no kernel for fake tensors
        patch.setattr(torch.nn.Module, "to", lambda module, _: module)  # fake parameters cannot be moved
        with GPU:
            trainer, recorders = StageTrainer(model, stage, 6, loader, options), []
        for batch in batches:
            batch, values = batch.to(GPU), list(torch.empty(3, device=GPU))
            with OperationRecorder() as recorder:
                trainer._update_weights(batch, values)
            recorders.append(recorder.operations)
    return recorders[1:]


def assert_step_is_static(context, stage, monkeypatch):
    first, second = record_fake_steps(context, stage, monkeypatch)
    assert first == second
    assert any("convolution_backward" in operation for operation in first)
    assert not [operation for operation in first if "copy" in operation and "type='cpu'" in operation]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", list(list_builtin_configs("scheme")))
def test_step_of_every_scheme_is_static(load_context, monkeypatch, scheme):
    context = load_context(scheme=scheme)
    for stage in (stage for stage in context.inputs.stages if not stage.produces_labels):
        assert_step_is_static(context, stage, monkeypatch)


def test_step_with_teacher_and_every_view_is_static(load_context, monkeypatch):
    stage_keys = {"views": "plain+light+heavy", "information": 1, "lid": 1, "insd": 1}
    context = load_context(scheme="nsa", stages={"s3": stage_keys})
    assert_step_is_static(context, context.inputs.stages[-1], monkeypatch)


def test_host_synchronisation_fails_on_fake_tensors(load_context, monkeypatch):
    context = load_context()
    monkeypatch.setattr(type(context.inputs.initial_model), "set_progress", lambda _, fraction: fraction.item())
    with pytest.raises(DataDependentOutputException):
        record_fake_steps(context, context.inputs.stages[0], monkeypatch)


def simulate_capture(run_step, memory_pool):
    outputs = {}
    return lambda: outputs.update(run_step()), outputs, memory_pool


def capture_constants(run_step, memory_pool):
    return lambda: None, run_step(), memory_pool


def fail_capture(run_step, memory_pool):
    run_step()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "reason"), [(simulate_capture, None), (capture_constants, "differs"), (fail_capture, "not permitted")]
)
def test_graphed_training_matches_eager_training_or_falls_back(load_context, monkeypatch, capture, reason):
    monkeypatch.setattr(step_graph, "_capture_graph", capture)
    context = load_context(optimizer="SGD", lr0=1e-3)
    stage, model = context.inputs.stages[0], context.inputs.initial_model
    loader, options = context.build_loader(stage, 0), context.trainer_options
    graphed, eager = (StageTrainer(model, stage, 6, loader, replace(options, step_graph=on)) for on in (True, False))
    graphed.train()
    for step in range(6):
        eager.train_step(step_graph.pad_to_bucket(eager.loader.get_batch(step)))
    assert [reason in note for note in graphed.notes] == [True] * bool(reason)
    assert len(graphed._graph._steps) == (reason is None)
    torch.testing.assert_close(graphed.ema.model.state_dict(), eager.ema.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_step_graph_is_refused_without_a_gpu(short_run_keys, tmp_path):
    with pytest.raises(yolonsa.YolonsaError, match="needs one CUDA GPU"):
        yolonsa.train(**short_run_keys, step_graph=True, project=tmp_path)
    assert not any(tmp_path.iterdir())
