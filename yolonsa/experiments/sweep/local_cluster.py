"""`cluster=local`: concurrent trials in child processes, which communicate through pipes and files, not sockets."""

import os
import pickle
import sys
import time
from collections import Counter, deque
from collections.abc import Generator
from contextlib import ExitStack
from itertools import batched, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from yolonsa.experiments.sweep.resources import MAX_RETRIES, Job, TrialFunction, allocate_resources
from yolonsa.interrupts import interrupt_worker, start_worker

POLL_INTERVAL_SECONDS = 0.1


class _Worker:
    """A child process that runs one job.

    It is not a `multiprocessing` process, which would re-execute a user's script that has no `__main__` guard.
    """

    def __init__(self, run_trial: TrialFunction, job: Job, environment: dict[str, str], directory: Path) -> None:
        self.job = job
        self.result_path, self.log_path = directory / "result.pickle", directory / "output.log"
        request_path = directory / "request.pickle"
        request_path.write_bytes(pickle.dumps((run_trial, job)))
        self.result_path.unlink(missing_ok=True)
        with self.log_path.open("wb") as log_file:
            self.process = start_worker(
                "yolonsa.experiments.sweep.local_worker", [request_path, self.result_path], environment, log_file
            )

    def read_error(self) -> str | None:
        """Return the error message of the exited worker's trial, or None if the trial succeeded."""
        if self.result_path.exists():
            message: str | None = pickle.loads(self.result_path.read_bytes())
            return message
        last_lines = self.log_path.read_text("utf-8", "replace").strip().splitlines()[-1:]
        summary = f"The worker process died {1 + MAX_RETRIES} times (last exit code {self.process.returncode})."
        return " ".join([summary, *last_lines])

    def close(self) -> None:
        """Kill the process if it is still running, and release its pipe."""
        self.process.kill()
        self.process.communicate()


def build_worker_environments(device: str | None, job_count: int, parallel: int | None) -> list[dict[str, str]]:
    """Return the environment variables of each concurrent worker: its thread count and GPUs.

    Workers share GPUs only if `parallel` exceeds the number that could have their own.
    """
    gpu_ids = [str(index) for index in range(torch.cuda.device_count())]
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_ids = visible_devices.split(",")[: len(gpu_ids)]
    node: dict[str, float] = {"CPU": os.process_cpu_count() or 1, "GPU": len(gpu_ids)}
    parallel, core_count, gpu_count = allocate_resources([node], device, job_count, parallel)
    gpu_groups = [group for group in batched(gpu_ids, gpu_count or 1, strict=False) if len(group) == gpu_count]
    thread_count = max(1, min(core_count, int(node["CPU"]) // parallel))
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(group), "OMP_NUM_THREADS": str(thread_count)}
        for group in islice(cycle(gpu_groups or [()]), parallel)
    ]


def run_trials_locally(
    run_trial: TrialFunction, jobs: list[Job], parallel: int | None
) -> Generator[tuple[Path, str | None]]:
    """Run each job in a new child process. The job of a worker that dies is retried up to `MAX_RETRIES` times.

    An interrupt is forwarded to the workers, which save a checkpoint. A further Ctrl-C kills them.

    Args:
        run_trial: The picklable function that a worker calls with a job.
        jobs: The jobs, in submission order.
        parallel: Maximum number of concurrent trials, or None to derive it from this machine's resources.

    Yields:
        Each job's run directory and error message, in completion order.
    """
    inherited = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environments = build_worker_environments(jobs[0][0].device, len(jobs), parallel)
    pending = deque(jobs)
    attempt_counts: Counter[Path] = Counter()
    workers: dict[int, _Worker] = {}  # by index into `environments`
    with ExitStack() as stack:
        directories = [Path(stack.enter_context(TemporaryDirectory())) for _ in environments]
        try:
            while pending or workers:
                for index, environment in enumerate(environments):
                    if pending and index not in workers:
                        workers[index] = _Worker(
                            run_trial, pending.popleft(), inherited | environment, directories[index]
                        )
                time.sleep(POLL_INTERVAL_SECONDS)
                for index in [index for index, worker in workers.items() if worker.process.poll() is not None]:
                    worker = workers.pop(index)
                    worker.close()
                    run_directory = worker.job[1]
                    attempt_counts[run_directory] += 1
                    if worker.result_path.exists() or attempt_counts[run_directory] > MAX_RETRIES:
                        yield run_directory, worker.read_error()
                    else:
                        pending.appendleft(worker.job)
        except KeyboardInterrupt:
            for worker in workers.values():
                interrupt_worker(worker.process)
            for worker in workers.values():
                worker.process.wait()
            raise
        finally:
            for worker in workers.values():
                worker.close()
