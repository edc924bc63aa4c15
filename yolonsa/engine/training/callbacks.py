"""The reporting callbacks, and the set of callbacks with which a run trains each stage."""

from collections.abc import Callable
from contextlib import ExitStack

from yolonsa.engine.training.checkpointing import Checkpointer, CheckpointStore
from yolonsa.engine.training.events import EventEmitter, StepEvent
from yolonsa.engine.training.recovery import build_recovery_callbacks
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback
from yolonsa.reporting.progress import open_progress_bar


class ProgressReporter(TrainerCallback):
    """Passes the step, the last interval's loss and the stage's length to `update_progress`."""

    def __init__(self, update_progress: Callable[[int, str, int], None]) -> None:
        self.update_progress = update_progress

    def on_step_end(self, trainer: StageTrainer) -> None:
        """Advance the progress bar."""
        latest = trainer.metrics.latest
        status = f"loss {sum(trainer.metrics.latest_losses.values()):.2f}" if latest else ""
        if "pseudo_labels" in latest:
            status += f", {latest['pseudo_labels']:.1f} pseudo-labels"
        self.update_progress(trainer.step, status, trainer.steps)


class StepEventPublisher(TrainerCallback):
    """Emits a `StepEvent` before and after each step, for the user's callbacks and the experiment loggers."""

    def __init__(self, emit_event: EventEmitter) -> None:
        self.emit_event = emit_event
        self.unpublished_metrics: dict[str, float] = {}

    def on_step_start(self, trainer: StageTrainer) -> None:
        """Emit `on_step_start`."""
        self._publish_event("on_step_start", trainer)

    def on_interval_end(self, trainer: StageTrainer) -> None:
        """Attach the new row to the next event."""
        self.unpublished_metrics = trainer.metrics.latest

    def on_step_end(self, trainer: StageTrainer) -> None:
        """Emit `on_step_end`."""
        self._publish_event("on_step_end", trainer)

    def _publish_event(self, method_name: str, trainer: StageTrainer) -> None:
        metrics, self.unpublished_metrics = self.unpublished_metrics, {}
        losses = trainer.metrics.latest_losses
        event = StepEvent(trainer.stage.name, trainer.step, trainer.steps, trainer.lr, losses, metrics)
        self.emit_event(method_name, event)


def train_with_callbacks(
    trainer: StageTrainer, checkpoint_store: CheckpointStore, save_seconds: float, emit_event: EventEmitter
) -> None:
    """Train to the end of the stage with recovery, progress output, events and checkpoints.

    Args:
        trainer: A trainer at step 0.
        checkpoint_store: Holds the stage's checkpoint. Training resumes from it, if it exists.
        save_seconds: The minimum time between checkpoints.
        emit_event: Receives the step events, on rank 0.
    """
    checkpointer = Checkpointer(checkpoint_store, save_seconds)
    trainer.callbacks[:0] = build_recovery_callbacks(trainer)  # the other callbacks need finite weights
    checkpointer.restore_trainer(trainer)
    with ExitStack() as stack:
        if trainer.options.distributed.is_main_process:
            update_progress = stack.enter_context(open_progress_bar(trainer.stage.name, trainer.steps, trainer.step))
            trainer.callbacks += [ProgressReporter(update_progress), StepEventPublisher(emit_event)]
        trainer.callbacks.append(checkpointer)
        stack.enter_context(checkpointer.defer_interrupt())
        trainer.train()
