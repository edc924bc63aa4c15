"""The events of the step loop. They are plain data, so that rank 0 can send them to the calling process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type EventEmitter = Callable[[str, Any], None]  # takes the name of a `Callback` method and its argument


@dataclass(frozen=True, slots=True)
class StepEvent:
    """`step` of the stage's `steps` are complete, and `lr` is the highest learning rate of the last one.

    `losses` holds each term's mean over the last complete logging interval, and is empty before the first. Reading a
    loss at every step would make the host wait for the GPU. `metrics` holds the numeric columns of the row of
    `results.csv` that this step completed, and is empty for any other step.
    """

    stage: str
    step: int
    steps: int
    lr: float
    losses: dict[str, float]
    metrics: dict[str, float]


def ignore_event(method_name: str, event: Any) -> None:
    """Discard an event: the `EventEmitter` of a run without callbacks."""
