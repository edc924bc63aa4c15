"""`cluster=HOST:PORT`: trials on an existing Ray cluster. No other module imports Ray."""

import os
import re
import signal
import socket
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from yolonsa.config import TrainConfig
from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep.resources import MAX_RETRIES, Job, TrialFunction, allocate_resources

CONNECT_TIMEOUT_SECONDS = 10
SAVE_TIMEOUT_SECONDS = 60


def validate_ray_address(address: str) -> None:
    """Raise `YolonsaError` unless Ray is installed and `address` accepts connections."""
    if not (match := re.fullmatch(r"\[?([^/\[\]]+)\]?:(\d{1,5})", address)):
        raise YolonsaError(f"cluster={address} must be local or the HOST:PORT of a Ray head node.")
    if not find_spec("ray"):
        raise YolonsaError(f'cluster={address} requires Ray. Install the extra: pip install ".[ray]".')
    try:  # ray.init would retry for minutes
        socket.create_connection((match[1], int(match[2])), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise YolonsaError(f"Cannot connect to {address} ({error}). Run ray start, or use cluster=local.") from error


def run_trials_on_ray(
    run_trial: TrialFunction, jobs: list[Job], address: str, parallel: int | None
) -> Generator[tuple[Path, str | None]]:
    """Run each job as a Ray task. The task of a worker that dies is retried up to `MAX_RETRIES` times.

    An interrupt is forwarded to the tasks, which save a checkpoint. A further Ctrl-C kills them.

    Args:
        run_trial: The function that a worker calls with a job.
        jobs: The jobs, in submission order.
        address: HOST:PORT of the head node.
        parallel: Maximum number of concurrent trials, or None to derive it from the cluster's resources.

    Yields:
        Each job's run directory and error message, in completion order.
    """

    def trial(config: TrainConfig, run_directory: Path) -> str | None:  # ray.remote rejects a functools.partial
        return run_trial(config, run_directory)

    with _connect_to_ray(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        parallel, core_count, gpu_count = allocate_resources(nodes, jobs[0][0].device, len(jobs), parallel)
        task = ray.remote(
            num_cpus=core_count,
            num_gpus=gpu_count,
            max_retries=MAX_RETRIES,
            max_calls=1,  # a new process per trial releases its memory
            runtime_env={"env_vars": {"OMP_NUM_THREADS": str(core_count)}},  # Ray keeps an inherited value
        )(trial)
        pending = deque(jobs)
        running: dict[Any, Path] = {}
        try:
            while pending or running:
                while pending and len(running) < parallel:
                    config, run_directory = pending.popleft()
                    running[task.remote(config, run_directory)] = run_directory
                (completed,), _ = ray.wait(list(running))
                try:
                    message = ray.get(completed)
                except ray.exceptions.RayError as error:
                    message = f"{type(error).__name__}: {error}"
                yield running.pop(completed), message
        except KeyboardInterrupt:
            for reference in running:
                ray.cancel(reference)  # calls the task's SIGINT handler
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=SAVE_TIMEOUT_SECONDS)
            raise
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


@contextmanager
def _connect_to_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address`.

    Ray determines this machine's IP address from the route to a public DNS server, and has no public option for it.
    The patch substitutes the route to `address`.
    """
    import ray

    if ray.is_initialized():
        raise YolonsaError(
            f"This process is already connected to Ray. Call ray.shutdown() before a sweep with cluster={address}."
        )
    services = ray._private.services
    get_node_address = services.node_ip_address_from_perspective
    termination_handler = signal.getsignal(signal.SIGTERM)
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
        try:
            with patch.object(
                services, "node_ip_address_from_perspective", lambda peer: get_node_address(peer or address)
            ):
                ray.init(address, logging_level="error", log_to_driver=False)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise YolonsaError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from error
        try:
            if signal.getsignal(signal.SIGTERM) != termination_handler:  # ray.init installs one that exits at once
                signal.signal(signal.SIGTERM, termination_handler)
            yield ray
        finally:
            ray.shutdown()
