"""The metrics of one stage, which the trainer writes and every callback reads."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class MetricStore:
    """Sums scalars on the device, and reduces them to one row for each logging interval.

    Attributes:
        totals: The sum of each scalar since the last row, as a tensor of shape ().
        rows: The stage's rows of `results.csv`: `stage`, `step`, `seconds`, `lr` and each scalar's mean.
        notes: Warnings for the run's result, such as a recovery from a non-finite loss.
    """

    totals: dict[str, Tensor] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def latest(self) -> dict[str, float]:
        """The last row without `stage` and `step`. It is empty before the first interval ends."""
        last_row = self.rows[-1] if self.rows else {}
        return {name: value for name, value in last_row.items() if name not in ("stage", "step")}

    @property
    def latest_losses(self) -> dict[str, float]:
        """The loss terms of the last row, without their `loss/` prefix."""
        return {name.removeprefix("loss/"): value for name, value in self.latest.items() if name.startswith("loss/")}

    def accumulate_scalars(self, scalars: dict[str, Tensor]) -> None:
        """Add one step's scalars to `totals`, without synchronising with the device."""
        self.totals = {name: self.totals.get(name, 0) + value.detach() for name, value in scalars.items()}

    def close_interval(self, stage_name: str, step: int, seconds: float, lr: float) -> None:
        """Append the means of the steps up to `step` to `rows`. This synchronises with the device."""
        step_count = step - (self.rows[-1]["step"] if self.rows else 0)
        means = {name: float(total) / step_count for name, total in self.totals.items()}
        self.rows.append({"stage": stage_name, "step": step, "seconds": seconds, "lr": lr} | means)
        self.totals = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the store's entries of a checkpoint."""
        return {"totals": self.totals, "rows": self.rows, "notes": self.notes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the store from a checkpoint."""
        self.totals, self.rows, self.notes = state["totals"], state["rows"], state["notes"]
