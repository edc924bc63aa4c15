"""Experiment loggers: the callbacks that the keys `tensorboard`, `mlflow` and `wandb` enable."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from yolonsa.config import TrainConfig
from yolonsa.engine.pipeline.events import Callback, create_emitter
from yolonsa.engine.training.events import EventEmitter
from yolonsa.errors import YolonsaError
from yolonsa.integrations.loggers.base import ExperimentLogger
from yolonsa.integrations.loggers.mlflow_logger import MlflowLogger
from yolonsa.integrations.loggers.tensorboard_logger import TensorBoardLogger
from yolonsa.integrations.loggers.wandb_logger import WandbLogger

# Each name is a key, an extra and an importable package.
LOGGER_CLASSES: dict[str, type[ExperimentLogger]] = {
    "tensorboard": TensorBoardLogger,
    "mlflow": MlflowLogger,
    "wandb": WandbLogger,
}


def select_logger_classes(keys: dict[str, Any]) -> list[type[ExperimentLogger]]:
    """Return the loggers that `keys` enables, and raise `YolonsaError` if the library of one is not installed."""
    names = [name for name in LOGGER_CLASSES if keys.get(name)]
    for name in names:
        if not all(map(find_spec, (name, *LOGGER_CLASSES[name].dependencies))):
            raise YolonsaError(f"{name}=True requires the {name} extra: pip install 'yolonsa[{name}]'")
    return [LOGGER_CLASSES[name] for name in names]


@contextmanager
def open_event_emitter(config: TrainConfig, callbacks: Sequence[Callback] = ()) -> Iterator[EventEmitter]:
    """Combine a run's loggers and callbacks, and close the loggers on exit.

    The loggers are opened at `on_run_start`, because only that event has the stored keys of a resumed run.

    Args:
        config: The keys that the caller gave. A missing extra is reported before the run directory is created.
        callbacks: Further receivers of every event, called after the loggers.

    Yields:
        The `emit_event` argument of `yolonsa.engine.train.train`.
    """
    select_logger_classes(config.model_dump())
    receivers = list(callbacks)
    forward_event = create_emitter(receivers)
    with ExitStack() as stack:

        def emit_event(method_name: str, event: Any) -> None:
            if method_name == "on_run_start":
                logger_classes = select_logger_classes(event.config)
                receivers[:0] = [stack.enter_context(logger_class(event)) for logger_class in logger_classes]
            forward_event(method_name, event)

        yield emit_event
