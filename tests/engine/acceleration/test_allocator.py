import platform

import psutil
import pytest
import torch

from yolonsa.engine.acceleration.allocator import retain_freed_memory

BLOCK_BYTES = 256 * 2**20


def measure_released_bytes():
    """Allocate and free one block, and return by how much the free reduced the resident set."""
    block = torch.ones(BLOCK_BYTES, dtype=torch.uint8)
    resident_bytes = psutil.Process().memory_info().rss
    del block
    return resident_bytes - psutil.Process().memory_info().rss


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_memory_is_retained_only_within_outermost_scope():
    with pytest.raises(ZeroDivisionError), retain_freed_memory():
        with retain_freed_memory():
            pass
        assert measure_released_bytes() < BLOCK_BYTES / 2
        raise ZeroDivisionError
    assert measure_released_bytes() > BLOCK_BYTES / 2
