"""Device selection and mixed precision."""

import logging
import os
import subprocess

import torch

from yolonsa.errors import YolonsaError

logger = logging.getLogger(__name__)

DRIVER_QUERY_TIMEOUT_SECONDS = 10
INSTALL_ADVICE = "Install a PyTorch build that supports the GPU and its driver"


def parse_gpu_indices(device: str | None) -> list[int]:
    """Return the CUDA indices that `device` names: none for a CPU or MPS, and the first GPU, if any, for None."""
    name = (device or "").lower().replace(" ", "")
    if not name:
        return [0] if torch.cuda.is_available() else []
    if name == "mps" or set(name.split(",")) == {"cpu"}:
        return []
    index_texts = ["0"] if name == "cuda" else name.replace("cuda:", "").split(",")
    if not all(index.isdigit() and int(index) < torch.cuda.device_count() for index in index_texts):
        if problem := _describe_unavailable_gpus():
            raise YolonsaError(f"device={device}: {problem}. {INSTALL_ADVICE}, or set device=cpu.")
        raise YolonsaError(f"device={device}: this machine has {torch.cuda.device_count()} GPUs. Set device=cpu.")
    return [int(index) for index in index_texts]


def select_device(device: str | None) -> torch.device:
    """Return this process's device, and make a GPU the current one. In a distributed run, `LOCAL_RANK` selects it."""
    if (device or "").lower() == "mps":
        if not torch.backends.mps.is_available():
            raise YolonsaError("device=mps: this machine has no Apple GPU. Set device=cpu.")
        return torch.device("mps")
    if not (indices := parse_gpu_indices(device)):
        if not device and (problem := _describe_unavailable_gpus()):
            logger.warning("Running on the CPU: %s. %s.", problem, INSTALL_ADVICE)
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK", 0))
    index = indices[rank] if len(indices) > 1 else indices[0] + rank
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=torch.device("cuda", index)).item()  # fails if the build has no kernels for this GPU
    except RuntimeError as error:
        problem = _describe_unavailable_gpus() or f"PyTorch {torch.__version__} cannot run on {_describe_gpu(index)}"
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        advice = "Free its memory" if "out of memory" in cause else INSTALL_ADVICE
        raise YolonsaError(f"{problem}: {cause}. {advice}, or set device=cpu.") from error
    return torch.device("cuda", index)


def _describe_gpu(index: int) -> str:
    if index >= torch.cuda.device_count():
        return f"GPU {index}"
    properties, architectures = torch.cuda.get_device_properties(index), " ".join(torch.cuda.get_arch_list())
    return f"GPU {index}, {properties.name} (sm_{properties.major}{properties.minor}; the build has {architectures})"


def _describe_unavailable_gpus() -> str | None:
    """Name the GPUs that the driver lists if PyTorch can use none, as with a CPU-only build or an old driver."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.check_output(command, text=True, timeout=DRIVER_QUERY_TIMEOUT_SECONDS).strip().splitlines()
    except OSError, subprocess.SubprocessError:
        return None
    return f"PyTorch {torch.__version__} cannot run on {', '.join(dict.fromkeys(names))}" if names else None


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit floating-point type that `device` supports natively, or None."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return an autocast context for the native 16-bit type of `device`. It is disabled if there is none."""
    dtype = get_half_dtype(device)
    return torch.autocast(device.type, dtype, enabled=enabled and dtype is not None, cache_enabled=False)
