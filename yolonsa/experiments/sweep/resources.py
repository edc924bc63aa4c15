"""Allocation of CPU cores and GPUs to concurrent trials."""

from collections.abc import Callable
from pathlib import Path

from yolonsa.config import TrainConfig
from yolonsa.errors import YolonsaError

MAX_RETRIES = 3  # per trial, after its worker process has died
CORES_PER_TRIAL = 4
Job = tuple[TrainConfig, Path]  # a trial's configuration and run directory
TrialFunction = Callable[[TrainConfig, Path], str | None]  # runs a job and returns its error message, if any


def count_requested_gpus(device: str) -> int:
    """Return the number of GPUs that the value of `device=` names."""
    return sum(name.strip() not in ("cpu", "mps") for name in device.lower().split(","))


def validate_cluster_device(device: str) -> None:
    """Raise `YolonsaError` if `device` selects specific GPUs, which the scheduler assigns on a cluster."""
    if (gpu_count := count_requested_gpus(device)) and device != ",".join(map(str, range(gpu_count))):
        raise YolonsaError(
            f"device={device}: with cluster=, the scheduler assigns the GPUs. Set device=0 for one GPU per trial or "
            "device=0,1 for two, and exclude GPUs with CUDA_VISIBLE_DEVICES."
        )


def allocate_resources(
    nodes: list[dict[str, float]], device: str | None, job_count: int, parallel: int | None
) -> tuple[int, int, int]:
    """Divide the resources of `nodes` among concurrent trials.

    Args:
        nodes: The "CPU" and "GPU" counts of each node.
        device: The value of `device=`. None requests one GPU per trial if any node has a GPU.
        job_count: Number of trials to run.
        parallel: The value of `parallel=`, or None to derive it from `nodes`.

    Returns:
        The number of concurrent trials, the cores per trial and the GPUs per trial.
    """
    gpu_count = count_requested_gpus(device) if device else int(any(node.get("GPU") for node in nodes))
    eligible_nodes = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpu_count]
    if not eligible_nodes:
        raise YolonsaError(f"No node of the cluster has a CPU core and {gpu_count} GPUs. Change device= or add a node.")
    capacities = [
        node["GPU"] // gpu_count if gpu_count else max(2, node["CPU"] // CORES_PER_TRIAL) for node in eligible_nodes
    ]
    parallel = min(job_count, parallel or int(sum(capacities)))
    trials_per_node = -(-parallel // len(eligible_nodes))
    core_count = min(
        node["CPU"] // (capacity if gpu_count else trials_per_node)
        for node, capacity in zip(eligible_nodes, capacities, strict=True)
    )
    return parallel, max(1, int(core_count)), gpu_count
