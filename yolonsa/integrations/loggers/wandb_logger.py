"""`wandb=True`."""

from typing import Any

from yolonsa.errors import YolonsaError
from yolonsa.integrations.loggers.base import DEFAULT_PROJECT_NAME, ExperimentLogger


class WandbLogger(ExperimentLogger):
    """Logs the keys as the configuration, and each scalar as `<stage>/<name>` against `<stage>/step`, to one W&B run.

    `WANDB_*` variables and W&B's settings files take precedence over the default project, name, ID and directory.
    """

    def open_sink(self) -> None:
        """Create the W&B run, or continue that of a resumed run. An active run of the caller is unaffected."""
        self.set_default_environment("WANDB_ERROR_REPORTING", "false")  # before the import, which reads it
        import wandb

        self.stage_names: set[str] = set()
        try:
            settings = wandb.setup().settings
            self.wandb_run = wandb.init(
                project=settings.project or DEFAULT_PROJECT_NAME,
                name=settings.run_name or self.run.output_directory.name,
                id=settings.run_id or self.load_or_create_run_id(),
                dir=wandb.env.get_dir(str(self.run.output_directory)),
                resume=settings.resume or "allow",
                reinit="create_new",
                config=self.run.config,
            )
        except wandb.Error as error:
            raise YolonsaError(f"W&B failed: {error} Run 'wandb login', or set WANDB_MODE=offline.") from error
        self.exit_stack.push(self._finish_run)

    def _finish_run(self, _: Any, error: BaseException | None, __: Any) -> None:
        self.wandb_run.finish(exit_code=int(error is not None))

    def log_scalars(self, stage_name: str, step: int, scalars: dict[str, float]) -> None:
        """Log `scalars` with the stage's step as their axis, because W&B's global step cannot restart or repeat."""
        if stage_name not in self.stage_names:
            self.stage_names.add(stage_name)
            self.wandb_run.define_metric(f"{stage_name}/*", step_metric=f"{stage_name}/step")
        self.wandb_run.log({f"{stage_name}/{name}": value for name, value in (scalars | {"step": step}).items()})
