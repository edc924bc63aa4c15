"""The step loop. It depends on stages and the detector protocol, and on no scheme or architecture."""

import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yolonsa.adaptation.criterion import TrainingCriterion
from yolonsa.adaptation.teacher import EmaTeacher
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.acceleration.allocator import retain_freed_memory
from yolonsa.engine.acceleration.cuda_graphs import capture_cuda_graph
from yolonsa.engine.acceleration.depthwise import enable_fast_depthwise
from yolonsa.engine.acceleration.devices import autocast, get_half_dtype
from yolonsa.engine.acceleration.step_graph import StepGraph
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.freezing import find_frozen_modules, find_stem_layers, freeze_modules
from yolonsa.engine.training.metric_store import MetricStore
from yolonsa.engine.training.optimizers import build_optimizer, compute_lr_factor
from yolonsa.engine.training.step_schedule import StepSchedule
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Stage

MAX_GRADIENT_NORM = 10.0
INTERVALS_PER_STAGE = 40
MAX_INTERVAL_STEPS = 100
TIMING_WARMUP_STEPS = 2  # these allocate memory and select kernels


class BatchSource(Protocol):
    """The batches of a stage. Each is a function of its step index."""

    @property
    def stream_batch_sizes(self) -> dict[str, int]:
        """The number of images that each stream contributes to a batch."""

    def iterate_batches(self, start: int, stop: int) -> Iterator[Any]:
        """Yield the batches of the steps in `range(start, stop)`. Each has a `to(device)` method."""


@dataclass(frozen=True)
class TrainerOptions:
    """The run-level settings that a step depends on. `pretrained` is whether the backbone has pretrained weights."""

    device: torch.device
    distributed: DistributedContext
    seed: int
    amp: bool
    compile: bool
    pretrained: bool
    step_graph: bool = False


class TrainerCallback:
    """A hook of the step loop, with access to the trainer. It runs in the training process, unlike `Callback`."""

    def on_step_start(self, trainer: StageTrainer) -> None:
        """Run before each step."""

    def on_interval_end(self, trainer: StageTrainer) -> None:
        """Run after a step that added a row to `trainer.metrics`. Only this hook may synchronise with the device."""

    def on_step_end(self, trainer: StageTrainer) -> None:
        """Run after each step, and after its `on_interval_end`. Setting `trainer.stop` ends the stage."""

    def state_dict(self) -> dict[str, Any]:
        """Return this callback's entries of a checkpoint. Their keys must be unique within the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore this callback from its entries of the checkpoint `state`."""


def compute_stage_seed(run_seed: int, stage: Stage) -> int:
    """Derive a stage's seed from `run_seed` and the stage's name."""
    return zlib.crc32(f"{run_seed} {stage.name}".encode())


def can_capture_graphs(detector: Detector, options: TrainerOptions) -> bool:
    """Return whether the training of `detector` can use CUDA graphs."""
    is_single_gpu = options.device.type == "cuda" and options.distributed.world_size == 1
    return is_single_gpu and detector.replayable and not options.compile


def _build_student(detector: Detector, stage: Stage, options: TrainerOptions) -> Detector:
    """Copy `detector` to the device, in training mode apart from the stage's frozen layers."""
    student = deepcopy(detector).to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    stem = find_stem_layers(student) if stage.freeze_stem and options.pretrained else []
    student.train()
    freeze_modules(stem + find_frozen_modules(student, stage.freeze))
    for layer in student.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1  # the EMA teacher already smooths the running statistics
            layer.training &= not stage.freeze_bn
    return student


class StageTrainer:
    """Trains a copy of a detector for one stage. The result is the teacher, `ema.model`.

    Args:
        detector: The initial weights, which are not modified.
        stage: The stage's hyperparameters.
        steps: The planned number of optimiser steps.
        loader: The source of each step's batch.
        options: The device, process group, seed and precision.
        criterion_class: Computes the named scalars of a batch. Those named `loss/*` are summed and minimised.
        epoch_count: The length of the stage in epochs, which `warmup_epochs` and `close_mosaic` need.
    """

    def __init__(
        self,
        detector: Detector,
        stage: Stage,
        steps: int,
        loader: BatchSource,
        options: TrainerOptions,
        criterion_class: Callable[..., TrainingCriterion] = TrainingCriterion,
        epoch_count: float | None = None,
    ) -> None:
        self.stage, self.loader, self.options = stage, loader, options
        self.schedule = StepSchedule(steps, dict(stage.step_changes))
        self.device, self.seed = options.device, compute_stage_seed(options.seed, stage)
        self.step, self.seconds, self.stop = 0, 0.0, False
        self.interval_steps = min(MAX_INTERVAL_STEPS, math.ceil(steps / INTERVALS_PER_STAGE))
        self._warmup_steps, self._mosaic_steps = stage.warmup * steps, float(steps)
        if epoch_count:
            self._mosaic_steps -= stage.close_mosaic * steps / epoch_count
            if stage.warmup_epochs is not None:  # as in Ultralytics, the last epoch is never part of it
                self._warmup_steps = min(stage.warmup_epochs, epoch_count - 1) * steps / epoch_count
        self._loss_factor = stage.batch if (stage.optimizer, stage.sgd_loss) == ("SGD", "sum") else 1
        self.metrics = MetricStore()
        self.callbacks: list[TrainerCallback] = []

        self.model = _build_student(detector, stage, options)
        self.ema = EmaTeacher(self.model, self._compute_ema_decay(1.0))
        self.criterion = criterion_class(
            self.model, self.ema, stage, loader.stream_batch_sizes, lambda: autocast(self.device, options.amp)
        ).to(self.device)
        self._enable_acceleration()
        self.optimizer = build_optimizer(self.model, stage, options.pretrained)
        self.scaler, self._lr_factor = self._create_scaler(), 1.0
        self._forward: nn.Module = self.criterion
        self._trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._float_buffers = [buffer for buffer in self.criterion.buffers() if buffer.is_floating_point()]
        self._graph = None
        if options.step_graph:
            self._graph = StepGraph(self._update_weights, self._trainable_parameters, self._list_state, self._end_graph)

    def _create_scaler(self) -> torch.GradScaler:
        # The scaler is enabled at every precision: it skips a step with non-finite gradients without synchronising.
        is_float16 = self.options.amp and get_half_dtype(self.device) == torch.float16
        return torch.GradScaler(
            self.device.type, 2.0**12 if is_float16 else 1.0, growth_interval=2000 if is_float16 else 2**30
        )

    def _list_state(self) -> list[Tensor]:
        states = [self.criterion.state_dict(), self.ema.model.state_dict(), *self.optimizer.state.values()]
        return [tensor for state in states for tensor in state.values()]

    def _end_graph(self, reason: str) -> None:
        self.scaler = self._create_scaler()  # a failed capture can leave it in the middle of a step
        self.notes.append(f"Stage '{self.stage.name}' continued without step_graph from step {self.step}: {reason}.")

    def _enable_acceleration(self) -> None:
        if self.device.type == "cpu":
            enable_fast_depthwise(self.model)
        if self.options.compile:
            self.model.compile()
        elif can_capture_graphs(self.model, self.options) and not self.options.step_graph:
            self.criterion.run_student = capture_cuda_graph(self.model)
            self.criterion.run_teacher = capture_cuda_graph(self.ema.model)

    def _compute_ema_decay(self, rate: float) -> float:
        span_steps = self.stage.ema_span * self.schedule.planned_steps / rate
        return 1 - 1 / max(1, span_steps) if self.stage.ema is None else self.stage.ema

    @property
    def steps(self) -> int:
        """The stage's current length."""
        return self.schedule.locate_step(self.step).step_count

    @property
    def lr(self) -> float:
        """The highest learning rate among the parameter groups."""
        return max(group["peak"] for group in self.optimizer.param_groups) * self._lr_factor

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The stage's rows of `results.csv`."""
        return self.metrics.rows

    @property
    def notes(self) -> list[str]:
        """The stage's warnings."""
        return self.metrics.notes

    @retain_freed_memory()
    def train(self) -> None:
        """Run the remaining steps, or until a callback sets `stop`."""
        if self.options.distributed.world_size > 1:
            self._forward = DistributedDataParallel(self.criterion, find_unused_parameters=True)
        start_time = time.perf_counter() - self.seconds
        for batch in self._iterate_batches():
            for callback in self.callbacks:
                callback.on_step_start(self)
            self.train_step(batch)
            self.seconds = time.perf_counter() - start_time
            if self.step % self.interval_steps == 0 or self.step == self.steps:
                self.metrics.close_interval(self.stage.name, self.step, self.seconds, self.lr)
                for callback in self.callbacks:
                    callback.on_interval_end(self)
            for callback in self.callbacks:
                callback.on_step_end(self)
            if self.stop or self.step == self.steps:
                break

    def _iterate_batches(self) -> Iterator[Any]:
        # No thread may pin memory while the first step captures CUDA graphs, so its batch is loaded without prefetch.
        yield from list(self.loader.iterate_batches(self.step, min(self.step + 1, self.steps)))
        while self.step < self.steps:  # a callback may extend the stage
            yield from self.loader.iterate_batches(self.step, self.steps)

    def train_step(self, batch: Any) -> None:
        """Update the student and the teacher from `batch`, without synchronising with the device."""
        # Every random draw follows from the step index, so a checkpoint needs no generator state.
        seed = zlib.crc32(f"{self.seed} {self.step} {self.options.distributed.rank}".encode())
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        position, planned_steps = self.schedule.locate_step(self.step), self.schedule.planned_steps
        self._lr_factor = compute_lr_factor(self.stage, position.planned_step, planned_steps, self._warmup_steps)
        if self.stage.close_mosaic:
            mosaic = self.stage.mosaic if position.planned_step < self._mosaic_steps else 0.0
            self.criterion.stage = self.stage.model_copy(update={"mosaic": mosaic})
        values = (self._lr_factor, self._compute_ema_decay(position.rate), position.planned_step / planned_steps)
        if self._graph:
            scalars = self._graph.run_step(batch.to(self.device), values, self.criterion.stage.mosaic)
        else:
            scalars = self._update_weights(batch.to(self.device), values)
        self.metrics.accumulate_scalars(scalars)
        self.step += 1

    def _update_weights(self, batch: Any, values: Sequence[Any]) -> dict[str, Tensor]:
        """Run one step. `values` are the learning-rate factor, the EMA decay and the progress: floats or tensors."""
        lr_factor, self.ema.decay, progress = values
        for group in self.optimizer.param_groups:
            group["lr"], group["capturable"] = group["peak"] * lr_factor, isinstance(lr_factor, Tensor)
        self.model.set_progress(progress)
        scalars = self._forward(batch)
        losses = [value for name, value in scalars.items() if name.startswith("loss/")]
        self.scaler.scale(torch.stack(losses).sum() * self._loss_factor).backward()
        # Ranks have different batches, so their running statistics, and hence their teachers, would diverge.
        self.options.distributed.broadcast_tensors(self._float_buffers)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._trainable_parameters, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.ema.update()
        return {name: value.detach() for name, value in scalars.items()}

    def _get_components(self) -> dict[str, Any]:
        return {
            "student": self.criterion,
            "teacher": self.ema.model,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of the trainer, its metrics and its callbacks. Its keys are a stored format."""
        state = {name: component.state_dict() for name, component in self._get_components().items()}
        state |= {"step": self.step, "seconds": self.seconds} | self.metrics.state_dict()
        for callback in self.callbacks:
            state |= callback.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the trainer, its metrics and the callbacks registered so far from the checkpoint `state`."""
        for name, component in self._get_components().items():
            component.load_state_dict(state[name])
        self.step, self.seconds = state["step"], state["seconds"]
        self.metrics.load_state_dict(state)
        for callback in self.callbacks:
            callback.load_state_dict(state)


@retain_freed_memory()
def measure_step_seconds(trainer: StageTrainer, min_duration_seconds: float) -> float:
    """Measure the mean duration of a step, after a warmup. The trainer's weights change.

    Args:
        trainer: A trainer that is discarded afterwards.
        min_duration_seconds: The minimum total duration of the measured steps.

    Returns:
        Seconds per step. It is the mean and not the median, because a time budget includes the slow steps.

    Raises:
        YolonsaError: If the device runs out of memory.
    """
    durations: list[float] = []
    batches = list(trainer.loader.iterate_batches(0, 4))
    try:
        while len(durations) <= TIMING_WARMUP_STEPS or sum(durations[TIMING_WARMUP_STEPS:]) < min_duration_seconds:
            start_time = time.perf_counter()
            trainer.train_step(batches[len(durations) % len(batches)])
            torch.get_device_module(trainer.device).synchronize()
            durations.append(time.perf_counter() - start_time)
    except torch.OutOfMemoryError as error:
        raise YolonsaError(
            f"Stage '{trainer.stage.name}' does not fit in memory on {trainer.device} (batch={trainer.stage.batch}). "
            "Reduce batch or imgsz."
        ) from error
    return statistics.fmean(durations[TIMING_WARMUP_STEPS:])
