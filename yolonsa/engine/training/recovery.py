"""Callbacks that roll the weights back after a non-finite loss or a collapse of self-training."""

import math
from copy import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from yolonsa.adaptation.collapse_detection import CollapseDetector, CollapseStatus
from yolonsa.adaptation.teacher import list_float_tensors
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback
from yolonsa.errors import YolonsaError

MAX_CONSECUTIVE_RECOVERIES = 3


class TeacherSnapshot:
    """An in-memory copy of the teacher at the end of the last interval that was finite and healthy."""

    def __init__(self, teacher: nn.Module) -> None:
        self.tensors = [tensor.clone() for tensor in list_float_tensors(teacher)]

    def copy_from(self, model: nn.Module) -> None:
        """Overwrite the snapshot with the parameters and buffers of `model`."""
        torch._foreach_copy_(self.tensors, list_float_tensors(model))

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the parameters and buffers of `model` with the snapshot."""
        torch._foreach_copy_(list_float_tensors(model), self.tensors)


class NonFiniteRecovery(TrainerCallback):
    """Resets the student and the teacher to `snapshot` after an interval with a non-finite metric or weight."""

    def __init__(self, snapshot: TeacherSnapshot) -> None:
        self.snapshot = snapshot
        self.consecutive_count = 0

    def on_interval_end(self, trainer: StageTrainer) -> None:
        """Recover, or raise `YolonsaError` if recovery keeps failing or no step of the stage was finite."""
        is_finite = trainer.ema.is_finite() and all(map(math.isfinite, trainer.metrics.latest.values()))
        if trainer.options.distributed.run_and_broadcast(lambda: is_finite):
            self.consecutive_count = 0
            return
        self.consecutive_count += 1
        if self.consecutive_count > MAX_CONSECUTIVE_RECOVERIES or self.consecutive_count == trainer.steps:
            raise YolonsaError(
                f"Stage '{trainer.stage.name}': non-finite loss in {self.consecutive_count} consecutive intervals "
                f"(step={trainer.step}, lr={trainer.lr:.3g}). Reduce lr0 or set amp=False."
            )
        for model in (trainer.model, trainer.ema.model):
            self.snapshot.copy_to(model)
        trainer.criterion.labeller.moments.nan_to_num_(0, 0, 0)
        trainer.metrics.notes.append(
            f"Stage '{trainer.stage.name}': NaN or infinite loss by step {trainer.step}. "
            "Restored the last finite weights."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the number of consecutive non-finite intervals."""
        return {"recoveries": self.consecutive_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the number of consecutive non-finite intervals."""
        self.consecutive_count = state["recoveries"]


class CollapseRollback(TrainerCallback):
    """Updates the snapshot after each healthy interval, and ends a collapsed stage with the snapshot as its teacher.

    It runs after `recovery`, whose snapshot it shares, and skips the intervals that were non-finite.
    """

    def __init__(self, recovery: NonFiniteRecovery) -> None:
        self.recovery, self.snapshot = recovery, recovery.snapshot
        self.detector = CollapseDetector()

    def on_interval_end(self, trainer: StageTrainer) -> None:
        """Update the snapshot, or roll the teacher back and stop. A doubtful interval does neither."""
        if self.recovery.consecutive_count:
            return
        status = self._update_status(trainer)
        if status == "healthy":
            self.snapshot.copy_from(trainer.ema.model)
        elif status == "collapsed":
            self.snapshot.copy_to(trainer.ema.model)
            trainer.metrics.notes.append(
                f"Stage '{trainer.stage.name}' collapsed at step {trainer.step}. Restored the last healthy teacher."
            )
            trainer.stop = True

    def _update_status(self, trainer: StageTrainer) -> CollapseStatus:
        label_filter = trainer.criterion.labeller
        if not (trainer.stage.uses_teacher_labels and label_filter.is_warmed_up()):
            return "healthy"
        status = self.detector.update_status(label_filter.estimate_object_counts())
        # That estimate lags by about 50 steps, so a teacher that has just collapsed shows only in the recent counts.
        recent_status = copy(self.detector).update_status(label_filter.lately.tolist())
        if status == "collapsed" or recent_status == "healthy":
            return status
        return recent_status if trainer.step == trainer.steps else "doubtful"

    def state_dict(self) -> dict[str, Any]:
        """Return the collapse detector's state and the snapshot."""
        return {"health": asdict(self.detector), "healthy": self.snapshot.tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the collapse detector and the snapshot."""
        self.detector = CollapseDetector(**state["health"])
        torch._foreach_copy_(self.snapshot.tensors, state["healthy"])


def build_recovery_callbacks(trainer: StageTrainer) -> list[TrainerCallback]:
    """Return `NonFiniteRecovery` and `CollapseRollback` in call order, with a snapshot of the current teacher."""
    recovery = NonFiniteRecovery(TeacherSnapshot(trainer.ema.model))
    return [recovery, CollapseRollback(recovery)]
