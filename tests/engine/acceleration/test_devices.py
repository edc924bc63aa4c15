"""Device selection, with a mock of the GPU and its driver."""

import os
from types import SimpleNamespace

import pytest
import torch

import yolonsa
from yolonsa import YolonsaError
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.training.distributed import init_distributed


@pytest.fixture
def unsupported_gpu(monkeypatch):
    def launch_kernel(*_, **__):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setattr(torch, "ones", launch_kernel)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    properties = SimpleNamespace(name="GTX 1080", major=6, minor=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)


@pytest.mark.parametrize("verb", [yolonsa.train, yolonsa.compare])
def test_gpu_without_kernels_is_named_before_any_output(unsupported_gpu, verb, tmp_path):
    message = r"cannot run on GPU 0, GTX 1080 \(sm_61; the build has sm_75 sm_90\): .*no kernel image.* set device=cpu"
    with pytest.raises(YolonsaError, match=message):
        verb(data="demo.yaml", project=tmp_path)
    assert not any(tmp_path.iterdir())
    assert select_device("cpu").type == "cpu"


def test_gpu_that_only_the_driver_lists_is_named(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho RTX 4090")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(YolonsaError, match="cannot run on RTX 4090"):
        select_device("0")
    assert select_device("cpu").type == "cpu" and not caplog.messages
    assert select_device(None).type == "cpu" and "cannot run on RTX 4090" in caplog.text


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpu_ranks_use_gloo_where_nccl_is_unavailable(monkeypatch, has_nccl, expected):
    def report_backend(backend, *_):
        raise LookupError(backend)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("yolonsa.engine.training.distributed.select_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", report_backend)
    with pytest.raises(LookupError, match=expected), init_distributed("0,1"):
        pass
