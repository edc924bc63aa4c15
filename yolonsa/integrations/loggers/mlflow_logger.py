"""`mlflow=True`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from yolonsa.errors import YolonsaError
from yolonsa.integrations.loggers.base import DEFAULT_PROJECT_NAME, ExperimentLogger

RUN_ID_TAG = "yolonsa_run_id"


@contextmanager
def _translate_errors() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        raise YolonsaError(f"MLflow failed: {error} Check MLFLOW_TRACKING_URI, or set mlflow=False.") from error


class MlflowLogger(ExperimentLogger):
    """Logs the keys as parameters, and each scalar as the metric `<stage>/<name>`, to one MLflow run.

    The store is the one that `MLFLOW_TRACKING_URI` or `mlflow.set_tracking_uri` names, or else `mlflow.db` beside the
    run directory. It uses its own client, so the calling program's active MLflow run is unaffected.
    """

    dependencies = ("sqlalchemy", "alembic")  # for the SQLite store, which mlflow-skinny alone cannot open

    def open_sink(self) -> None:
        """Create the MLflow run, or reopen that of a resumed run."""
        self.set_default_environment("MLFLOW_DISABLE_TELEMETRY", "true")  # before the import, which reads it
        import mlflow

        project_directory, tracking_uri, artifact_uri = self.run.output_directory.parent, None, None
        if not mlflow.is_tracking_uri_set():
            database_path = (project_directory / "mlflow.db").as_posix()
            tracking_uri = "sqlite:///" + database_path.replace("%", "%25").replace("?", "%3F")
            artifact_uri = (project_directory / "mlflow_artifacts").as_uri()
        # Parallel trials must not create the same schema or experiment concurrently.
        with _translate_errors(), FileLock(project_directory / ".mlflow.lock"):
            self.client = mlflow.MlflowClient(tracking_uri)
            self._open_run(self._resolve_experiment_id(artifact_uri))
        self.exit_stack.push(self._terminate_run)

    def _resolve_experiment_id(self, artifact_uri: str | None) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT_NAME
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name, artifact_uri)

    def _open_run(self, experiment_id: str) -> None:
        from mlflow.entities import Param

        run_id = self.load_or_create_run_id()
        self.logged_steps: dict[str, set[int]] = {}  # before the resume, by metric
        if matches := self.client.search_runs([experiment_id], f"tags.{RUN_ID_TAG} = '{run_id}'"):
            self.mlflow_run_id = matches[0].info.run_id
            self.client.update_run(self.mlflow_run_id, "RUNNING")
            for key in matches[0].data.metrics:
                self.logged_steps[key] = {item.step for item in self.client.get_metric_history(self.mlflow_run_id, key)}
            return
        tags = {RUN_ID_TAG: run_id, "output_directory": str(self.run.output_directory)}
        run = self.client.create_run(experiment_id, tags=tags, run_name=self.run.output_directory.name)
        self.mlflow_run_id = run.info.run_id
        params = [Param(key, str(value)) for key, value in self.run.config.items()]
        self.client.log_batch(self.mlflow_run_id, params=params)

    def _terminate_run(self, _: Any, error: BaseException | None, __: Any) -> None:
        status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        with _translate_errors():
            self.client.set_terminated(self.mlflow_run_id, status)

    def log_scalars(self, stage_name: str, step: int, scalars: dict[str, float]) -> None:
        """Log `scalars`, except those that the run had logged for this step before it was resumed."""
        from mlflow.entities import Metric

        timestamp = time.time_ns() // 1_000_000
        metrics = [Metric(f"{stage_name}/{name}", value, timestamp, step) for name, value in scalars.items()]
        new_metrics = [metric for metric in metrics if step not in self.logged_steps.get(metric.key, ())]
        with _translate_errors():
            self.client.log_batch(self.mlflow_run_id, new_metrics)
