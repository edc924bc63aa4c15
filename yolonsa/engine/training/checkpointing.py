"""Mid-stage checkpoints, written periodically and on Ctrl-C or a termination signal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback
from yolonsa.interrupts import InterruptHandler, handle_interrupts

CHECKPOINT_NAME = "progress"
POLL_STEPS = 10  # between the broadcasts of an interrupt, each of which makes every rank wait for its device


class CheckpointStore(Protocol):
    """Persistent storage for the state of one stage."""

    def save_state(self, name: str, state: dict[str, Any]) -> None:
        """Write `state` atomically under `name`."""

    def load_state(self, name: str) -> dict[str, Any] | None:
        """Return the state stored under `name`, or None if there is none."""


class Checkpointer(TrainerCallback):
    """Saves the trainer to `store` every `save_seconds`. It runs on every rank, and only rank 0 accesses `store`."""

    def __init__(self, store: CheckpointStore, save_seconds: float) -> None:
        self.store, self.save_seconds = store, save_seconds
        self.last_save_time = time.monotonic()
        self.interrupt_handler = InterruptHandler()

    def restore_trainer(self, trainer: StageTrainer) -> None:
        """Load the stored checkpoint into `trainer`, if there is one."""
        if state := trainer.options.distributed.run_and_broadcast(lambda: self.store.load_state(CHECKPOINT_NAME)):
            trainer.load_state_dict(state)

    def on_step_end(self, trainer: StageTrainer) -> None:
        """Save if a checkpoint is due. After an interrupt, every rank raises `KeyboardInterrupt` at the same step."""
        distributed = trainer.options.distributed
        should_stop = distributed.is_main_process and self._save_if_due(trainer)
        is_polled = distributed.world_size == 1 or trainer.step % POLL_STEPS == 0 or trainer.step == trainer.steps
        if is_polled and distributed.run_and_broadcast(lambda: should_stop):
            raise KeyboardInterrupt

    def _save_if_due(self, trainer: StageTrainer) -> bool:
        should_stop = self.interrupt_handler.is_requested  # read once: a signal can arrive during the save
        if (should_stop or time.monotonic() - self.last_save_time >= self.save_seconds) and not trainer.stop:
            self.store.save_state(CHECKPOINT_NAME, trainer.state_dict())
            self.last_save_time = time.monotonic()
        return should_stop

    @contextmanager
    def defer_interrupt(self) -> Iterator[None]:
        """Within the context, defer an interrupt until the current step is saved. A further Ctrl-C raises at once."""
        with handle_interrupts() as self.interrupt_handler:
            self.interrupt_handler.is_deferred = True
            try:
                yield
            finally:
                self.interrupt_handler.is_deferred = False
        if self.interrupt_handler.is_requested:
            raise KeyboardInterrupt
