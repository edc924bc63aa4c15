"""`tensorboard=True`."""

from typing import Any

from yolonsa.integrations.loggers.base import ExperimentLogger


class TensorBoardLogger(ExperimentLogger):
    """Writes each stage's event file to `tensorboard/<stage>/` in the run directory."""

    def open_sink(self) -> None:
        """Start without writers: each is created at its stage's first scalar."""
        self.writers: dict[str, Any] = {}

    def log_scalars(self, stage_name: str, step: int, scalars: dict[str, float]) -> None:
        """Write `scalars` to the stage's event file."""
        from torch.utils.tensorboard import SummaryWriter

        if stage_name not in self.writers:
            writer = SummaryWriter(self.run.output_directory / "tensorboard" / stage_name)
            self.writers[stage_name] = self.exit_stack.enter_context(writer)
        for name, value in scalars.items():
            self.writers[stage_name].add_scalar(name, value, step)
