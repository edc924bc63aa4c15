"""Scoped tuning of glibc's allocator."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
DEFAULT_OPTIONS = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}  # from mallopt(3): glibc has no getter
RETAINING_OPTIONS = {M_TRIM_THRESHOLD: 2**30, M_MMAP_MAX: 0}

_lock = threading.Lock()
_scope_count = 0


def _update_scope_count(change: int) -> None:
    global _scope_count
    with _lock:
        _scope_count += change
        if platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL("libc.so.6")
            for option, value in (RETAINING_OPTIONS if _scope_count else DEFAULT_OPTIONS).items():
                libc.mallopt(option, value)
            if not _scope_count:
                libc.malloc_trim(0)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process within the context, which may be nested or used as a decorator.

    By default glibc returns large freed blocks to the kernel, so every batch incurs their page faults again. The
    outermost exit restores the default options and releases the retained memory.
    """
    _update_scope_count(1)
    try:
        yield
    finally:
        _update_scope_count(-1)
