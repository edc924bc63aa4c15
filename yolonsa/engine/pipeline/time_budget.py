"""Rescaling of stages while they train, so that a run ends at `time=` whatever the throughput."""

import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import override

from yolonsa.engine.pipeline.manifest import Manifest
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback

TARGET_FRACTION, TOLERANCE_FRACTION = 0.99, 0.004  # of `time=`
# Of the planned steps. If the process was stopped for long, overrunning the budget is preferable to an untrained model.
MIN_STEP_FRACTION, MAX_STEP_FRACTION = 0.25, 4.0
MEASURED_INTERVAL_COUNT = 2


class TimeBudget(TrainerCallback):
    """Sets the length of the stage in progress after each interval, and records it in the manifest.

    Args:
        manifest: A manifest with `stage_seconds`.
        run_directory: Where the manifest is saved.
        start_time: The `time.monotonic()` at which this process started on the run.
    """

    def __init__(self, manifest: Manifest, run_directory: Path, start_time: float) -> None:
        self.manifest, self.run_directory = manifest, run_directory
        self.start_time = start_time - manifest.spent_seconds
        self.budget_seconds = 3600 * (manifest.config.time or 0)
        # The step and time at the end of recent intervals. A stage's first includes start-up, so it is not measured.
        self._timestamps = {name: deque[tuple[int, float]]() for name in manifest.stage_seconds}

    @override
    def on_interval_end(self, trainer: StageTrainer) -> None:
        step_count = trainer.options.distributed.run_and_broadcast(lambda: self._fit_step_count(trainer))
        if step_count:
            trainer.schedule.set_step_count(trainer.step, step_count)
            stage = next(stage for stage in self.manifest.scheme.stages if stage.name == trainer.stage.name)
            stage = stage.model_copy(update={"step_changes": dict(trainer.schedule.changes)})
            self.manifest = self.manifest.replace_stage(stage)
        if trainer.options.distributed.is_main_process:
            self.save_manifest()

    def save_manifest(self) -> None:
        """Record the time spent so far, and the changes of length."""
        replace(self.manifest, spent_seconds=time.monotonic() - self.start_time).save(self.run_directory)

    def _fit_step_count(self, trainer: StageTrainer) -> int | None:
        """Return the length that ends the run in time if later stages are scaled alike, or None if it is fixed."""
        name, step, now = trainer.stage.name, trainer.step, time.monotonic()
        timestamps = self._timestamps[name]
        timestamps.append((step, now))
        first_step, first_time = timestamps.popleft() if len(timestamps) > MEASURED_INTERVAL_COUNT else timestamps[0]
        current, *later = list(self.manifest.stage_seconds.values())[list(self.manifest.stage_seconds).index(name) :]
        if not current.scalable or step in (first_step, trainer.steps):
            return None
        planned_steps = trainer.schedule.planned_steps
        step_seconds = (now - first_time) / (step - first_step)
        slowdown = step_seconds * planned_steps / current.scalable
        fixed_seconds = slowdown * sum(seconds.fixed for seconds in (current, *later))
        available_seconds = self.start_time + TARGET_FRACTION * self.budget_seconds - now - fixed_seconds
        remaining_fraction = 1 - trainer.schedule.locate_step(step).planned_step / planned_steps
        own_seconds = remaining_fraction * current.scalable
        available_seconds *= own_seconds / (own_seconds + sum(seconds.scalable for seconds in later))
        if abs(available_seconds - (trainer.steps - step) * step_seconds) < TOLERANCE_FRACTION * self.budget_seconds:
            return trainer.steps
        step_count = min(step + available_seconds / step_seconds, MAX_STEP_FRACTION * planned_steps)
        return max(step + 1, int(max(step_count, MIN_STEP_FRACTION * planned_steps)))
