"""The length of a stage, which `time=` may change while the stage trains."""

from dataclasses import dataclass
from typing import NamedTuple


class SchedulePosition(NamedTuple):
    """Where a step lies in the planned schedule.

    Attributes:
        planned_step: The equivalent step of the planned schedule, which sets the learning rate.
        rate: The planned steps that one step stands for.
        step_count: The stage's length as of this step.
    """

    planned_step: float
    rate: float
    step_count: int


@dataclass
class StepSchedule:
    """Stretches the remainder of a schedule of `planned_steps` at each of `changes`, a new length by step index."""

    planned_steps: int
    changes: dict[int, int]

    def locate_step(self, step: int) -> SchedulePosition:
        """Return the position of `step`, which depends only on the changes up to it."""
        planned_step, rate, step_count, previous_step = 0.0, 1.0, self.planned_steps, 0
        for change_step in sorted(index for index in self.changes if index <= step):
            planned_step += rate * (change_step - previous_step)
            previous_step, step_count = change_step, self.changes[change_step]
            rate = (self.planned_steps - planned_step) / (step_count - change_step)
        return SchedulePosition(planned_step + rate * (step - previous_step), rate, step_count)

    def set_step_count(self, step: int, step_count: int) -> None:
        """From `step` on, make the stage `step_count` steps long, and discard any later change."""
        self.changes = {earlier: count for earlier, count in self.changes.items() if earlier < step}
        if step_count != self.locate_step(step).step_count:
            self.changes[step] = step_count
