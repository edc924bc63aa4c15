"""The engine as an Ultralytics trainer: `YOLO(...).train(trainer=yolonsa.AdaptationTrainer, ...)`."""

import logging
import math
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ultralytics.models.yolo.detect import DetectionTrainer

from yolonsa.config import parse_train_config
from yolonsa.engine import train as train_module
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.pipeline.events import Callback, RunEvent, StageEndEvent, StageEvent
from yolonsa.engine.pipeline.results import StageResult, TrainResult
from yolonsa.engine.training.events import StepEvent
from yolonsa.errors import YolonsaError
from yolonsa.integrations.loggers import open_event_emitter
from yolonsa.integrations.ultralytics_arguments import find_train_call, get_initial_model_path
from yolonsa.integrations.ultralytics_metrics import METRIC_KEYS, convert_score
from yolonsa.terminal import log_to_console, suppress_output

LOSS_NAMES = {"class": "cls", "sides": "dfl"}  # where Ultralytics has another name for a term


class AdaptationTrainer(DetectionTrainer):
    """Trains as `yolonsa train` does, and calls the script's Ultralytics callbacks.

    Args:
        overrides: Keys of `yolonsa.train`, and those of Ultralytics that do not contradict it.
        _callbacks: Functions of the trainer, by Ultralytics' event name.

    Attributes:
        result: What `yolonsa.train` returns, once `train` has finished.
    """

    args: SimpleNamespace

    def __init__(
        self, *, overrides: dict[str, Any] | None = None, _callbacks: dict[str, list[Callable[..., Any]]] | None = None
    ) -> None:
        self._is_constructing = True
        # The base constructor writes to `save_dir`, before the engine has checked that it is outside the dataset.
        with _preserve_process_state(), TemporaryDirectory() as temporary_directory:
            model, arguments = find_train_call() or (None, overrides or {})
            if model is not None:
                arguments = {"model": get_initial_model_path(model), "task": model.task} | arguments
            super().__init__(
                overrides={"model": str(arguments.get("model")), "device": "cpu", "save_dir": temporary_directory}
            )
        self._is_constructing = False

        self.config = parse_train_config(arguments)
        vars(self.args).update(arguments | self.config.model_dump())
        self.device = select_device(self.config.device)
        self.batch_size, self.amp, self.stop = self.config.batch, self.config.amp, False
        if model is not None:
            self.model = model.model
        self._set_output_directory(Path(self.config.project) / (self.config.name or "train"))
        self.metrics: dict[str, float] = dict.fromkeys(METRIC_KEYS, math.nan)
        self.validator = SimpleNamespace(metrics=None)
        self.lr: dict[str, float] = {}
        self.result: TrainResult | None = None
        # An earlier `model.predict` leaves Ultralytics' analytics among the model's callbacks.
        self.callbacks: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        for event, functions in (_callbacks or {}).items():
            self.callbacks[event] = [function for function in functions if not _is_ultralytics_function(function)]

    @property
    def ddp(self) -> bool:
        """True in the base constructor only, which then neither imports nor starts loggers, uploads or analytics."""
        return self._is_constructing

    @ddp.setter
    def ddp(self, _: bool) -> None:
        pass

    def get_dataset(self) -> dict[str, Any]:
        """Leave the data to the engine: Ultralytics' reader executes a data file's `download` key.

        Returns:
            An empty dictionary, which gets `names` and `nc` when the run starts.
        """
        return {}

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """Keep the caller's model unchanged until training has finished: the engine builds a new one from the file.

        Returns:
            The initial model.
        """
        return self.model

    def train(self) -> None:
        """Run every stage of the scheme. `best` is then the path of the adapted weights."""
        adapter = _CallbackAdapter(self)
        try:
            output_context = log_to_console() if self.args.verbose else suppress_output()
            with output_context, open_event_emitter(self.config, [adapter]) as emit_event:
                self.result = train_module.train(self.config, emit_event=emit_event)
            adapter.set_result(self.result)  # a run that was already finished emits no events
        finally:
            self.run_callbacks("teardown")

    def _set_output_directory(self, output_directory: Path) -> None:
        self.save_dir, self.wdir = output_directory, output_directory / "weights"
        self.best = self.last = self.wdir / "best.pt"
        self.csv = output_directory / "results.csv"
        self.args.save_dir, self.args.name = str(output_directory), output_directory.name


class _CallbackAdapter(Callback):
    """Turns the engine's events into the trainer's attributes and callbacks. Epochs are numbered across stages."""

    def __init__(self, trainer: AdaptationTrainer) -> None:
        self.trainer = trainer
        self.names: list[str] = []
        self.epoch_counts: dict[str, int] = {}
        self.first_epoch = 0  # of the current stage
        self.is_in_epoch = False

    def on_run_start(self, event: RunEvent) -> None:
        trainer, self.names = self.trainer, list(event.names)
        vars(trainer.args).update(event.config)
        trainer._set_output_directory(event.output_directory)
        trainer.data = {"names": dict(enumerate(event.names)), "nc": len(event.names)}
        trainer.train_time_start = time.time()
        for stage in event.stages:
            self._count_epochs(stage)
        self._run_callbacks("on_pretrain_routine_start", "on_pretrain_routine_end", "on_train_start")

    def on_stage_start(self, event: StageEvent) -> None:
        self._count_epochs(event)

    def on_step_start(self, event: StepEvent) -> None:
        if not self.is_in_epoch:
            self.trainer.epoch, self.is_in_epoch = self._compute_epoch(event), True
            self._run_callbacks("on_train_epoch_start")
        self._run_callbacks("on_train_batch_start")

    def on_step_end(self, event: StepEvent) -> None:
        trainer = self.trainer
        trainer.lr = {"lr/pg0": event.lr}
        trainer.tloss = {
            f"{LOSS_NAMES.get(term, term)}_loss": torch.tensor(value) for term, value in event.losses.items()
        }
        trainer.loss_names, trainer.loss = tuple(trainer.tloss), torch.tensor(math.fsum(event.losses.values()))
        self._run_callbacks("on_train_batch_end")
        if self._compute_epoch(event) > trainer.epoch:
            self._end_epoch()
            if event.step < event.steps:  # the stage's last epoch includes its validation
                self._run_callbacks("on_fit_epoch_end")

    def on_validation_end(self, result: StageResult) -> None:
        trainer, score = self.trainer, result.target or result.source
        if score and score.classes:
            trainer.validator.metrics = convert_score(score, self.names)
            trainer.metrics = trainer.validator.metrics.results_dict
            trainer.fitness = trainer.best_fitness = trainer.metrics.pop("fitness")

    def on_stage_end(self, event: StageEndEvent) -> None:
        if self.is_in_epoch:  # a stage that collapsed ends early
            self._end_epoch()
        self.first_epoch += self.epoch_counts[event.result.name]
        self.trainer.epoch = self.first_epoch - 1
        if event.weights:
            self.trainer.best = self.trainer.last = event.weights
            self._run_callbacks("on_model_save")
        self._run_callbacks("on_fit_epoch_end")

    def on_run_end(self, result: TrainResult) -> None:
        self.set_result(result)
        self.trainer.run_callbacks("on_train_end")

    def set_result(self, result: TrainResult) -> None:
        self.names = result.names
        self.trainer._set_output_directory(result.folder)
        self.on_validation_end(result.stages[-1])

    def _count_epochs(self, stage: StageEvent) -> None:
        # `steps` was rounded up from whole epochs, so `epochs` is rounded down.
        self.epoch_counts[stage.name] = min(stage.steps, max(1, int(stage.epochs)))
        self.trainer.epochs = self.trainer.args.epochs = sum(self.epoch_counts.values())

    def _compute_epoch(self, event: StepEvent) -> int:
        return self.first_epoch + event.step * self.epoch_counts[event.stage] // event.steps

    def _end_epoch(self) -> None:
        self.is_in_epoch = False
        self._run_callbacks("on_train_epoch_end")

    def _run_callbacks(self, *events: str) -> None:
        for event in events:
            self.trainer.run_callbacks(event)
            if self.trainer.stop:
                raise YolonsaError(
                    f"A callback set trainer.stop in {event}, which is unsupported. Use time= or steps=."
                )


def _is_ultralytics_function(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "ultralytics"


def _preserve_process_state() -> ExitStack:
    """Undo on exit what the base constructor sets for the whole process, and hide its list of Ultralytics' defaults."""
    stack, logger = ExitStack(), logging.getLogger("ultralytics")
    stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    stack.callback(
        torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warn_only
    )
    flags = {torch.backends.cudnn: "deterministic", torch.utils.deterministic: "fill_uninitialized_memory"}
    for module, name in flags.items():
        stack.callback(setattr, module, name, getattr(module, name))
    stack.callback(_restore_environment, dict(os.environ))
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.ERROR)
    return stack


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
