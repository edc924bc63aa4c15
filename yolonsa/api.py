"""The verbs as functions. Each validates its keyword arguments before it imports PyTorch."""

from __future__ import annotations  # Lets inspect.signature work without the TYPE_CHECKING imports.

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import TYPE_CHECKING, Any

from pydantic import Field, InstanceOf

from yolonsa.config import (
    CheckConfig,
    ExportConfig,
    LabelConfig,
    PredictConfig,
    PredictorConfig,
    TrainConfig,
    ValConfig,
    VerbosityConfig,
    WeightsConfig,
    parse_train_config,
)
from yolonsa.engine.acceleration.allocator import retain_freed_memory
from yolonsa.engine.pipeline.events import Callback
from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep.keys import split_sweep_keys
from yolonsa.integrations.loggers import open_event_emitter
from yolonsa.schemes import load_scheme

if TYPE_CHECKING:
    from yolonsa.engine.export import ExportResult
    from yolonsa.engine.label import LabelResult
    from yolonsa.engine.pipeline.results import TrainResult
    from yolonsa.engine.predict import PredictResult
    from yolonsa.engine.val import ValResult
    from yolonsa.experiments.check.runner import CheckResult
    from yolonsa.experiments.sweep.runner import SweepResult


def _log_to_console(verbose: bool) -> AbstractContextManager[None]:
    from yolonsa.terminal import log_to_console, suppress_output  # Deferred so that `--help` does not import rich.

    return log_to_console() if verbose else suppress_output()


def _define_verb[**Keywords, Config: VerbosityConfig, Result](
    configure: Callable[Keywords, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Keywords, Result]]:
    """Return a decorator that turns a function of a configuration into a verb.

    Args:
        configure: The configuration class. The verb takes its typed keyword arguments and its docstring.

    Returns:
        The decorator. The decorated function logs to the console while it runs.
    """

    def decorate(run: Callable[[Config], Result]) -> Callable[Keywords, Result]:
        def run_verb(*args: Keywords.args, **keys: Keywords.kwargs) -> Result:
            if args:
                raise YolonsaError(f"yolonsa.{run.__name__} takes keyword arguments only, as in model='best.pt'.")
            config = configure(*args, **keys)
            with _log_to_console(config.verbose), retain_freed_memory():
                return run(config)

        run_verb.__name__ = run_verb.__qualname__ = run.__name__
        run_verb.__doc__ = configure.__doc__
        return run_verb

    return decorate


class _TrainArguments(TrainConfig):
    __doc__ = TrainConfig.__doc__

    callbacks: Sequence[InstanceOf[Callback]] = Field((), exclude=True)  # Not stored in config.yaml.


@_define_verb(_TrainArguments)
def train(arguments: _TrainArguments) -> TrainResult:
    """Run `yolonsa train`."""
    start_time, config = time.monotonic(), parse_train_config(arguments.dump_explicit_values())
    if not config.resume:
        load_scheme(config)
    from yolonsa.engine.train import train as run

    with open_event_emitter(config, arguments.callbacks) as emit_event:
        return run(config, start_time=start_time, emit_event=emit_event)


@_define_verb(ValConfig)
def val(config: ValConfig) -> ValResult:
    """Run `yolonsa val`."""
    from yolonsa.engine.val import val as run

    return run(config)


@_define_verb(PredictConfig)
def predict(config: PredictConfig) -> PredictResult:
    """Run `yolonsa predict`."""
    from yolonsa.engine.predict import predict as run

    return run(config)


class Predictor:
    """A model that is loaded once and called many times. It writes no file unless a key asks for one.

    Args:
        model: Weights or an export.
        **keys: The keys of `predict` other than `source`, as the defaults of each call.

    Attributes:
        names: The class names.
        thresholds: The suggested `conf` by class name, which `conf="auto"` applies. Empty if the model stores none.
    """

    def __init__(self, model: str | PathLike[str], **keys: Any) -> None:
        self._keys = keys | {"model": model}
        config = PredictorConfig(**self._keys)
        from yolonsa.engine.inference.backends import load_backend

        self._backend = load_backend(config)
        self.names, self.thresholds = list(self._backend.names), dict(self._backend.thresholds)

    def __call__(self, source: Any, **keys: Any) -> PredictResult:
        """Detect objects.

        Args:
            source: Any `source` of `predict`.
            **keys: Replace the defaults for this call.

        Returns:
            The result. Iterating it yields a `Prediction` for each image, in order.
        """
        from yolonsa.engine.inference.backends import validate_backend_keys
        from yolonsa.engine.inference.media_sources import open_media_source
        from yolonsa.engine.predict import MEDIA_SUFFIXES, run_prediction

        for key in keys.keys() & (WeightsConfig.model_fields.keys() - {"verbose"}):
            raise YolonsaError(f"{key}= is fixed when the model is loaded. Pass it to Predictor().")
        config = PredictorConfig(**self._keys | keys)
        validate_backend_keys(config, self._backend)
        with _log_to_console(config.verbose):
            return run_prediction(config, self._backend, open_media_source(source, MEDIA_SUFFIXES))


@_define_verb(LabelConfig)
def label(config: LabelConfig) -> LabelResult:
    """Run `yolonsa label`."""
    from yolonsa.engine.label import label as run

    return run(config)


@_define_verb(ExportConfig)
def export(config: ExportConfig) -> ExportResult:
    """Run `yolonsa export`."""
    from yolonsa.engine.export import export as run

    return run(config)


@_define_verb(CheckConfig)
def check(config: CheckConfig) -> CheckResult:
    """Run `yolonsa check`."""
    from yolonsa.experiments.check.runner import check as run

    return run(config)


def compare(**keys: Any) -> SweepResult:
    """Train every combination of the listed values, and rank them against a control."""
    config, training_keys = split_sweep_keys(keys)
    from yolonsa.experiments.sweep.runner import run_sweep as run

    with _log_to_console(config.verbose):
        return run(config.dump_explicit_values() | training_keys, "compare")


def sweep(**keys: Any) -> SweepResult:
    """Run compare over a range of values of one key, such as samples."""
    config, training_keys = split_sweep_keys(keys)
    from yolonsa.experiments.sweep.runner import run_sweep as run

    with _log_to_console(config.verbose):
        return run(config.dump_explicit_values() | training_keys, "sweep")
