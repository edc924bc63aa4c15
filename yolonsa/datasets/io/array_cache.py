"""A disk cache of arrays, invalidated when their input files change."""

import os
from collections.abc import Callable
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from yolonsa import files


def get_file_signature(path: str) -> str:
    """Return the path, size and modification time as text."""
    try:
        status = os.stat(path)
    except OSError:
        return f"{path}\n"
    return f"{path} {status.st_size} {status.st_mtime_ns}\n"


def load_or_compute_array(cache_name: str, paths: list[str], compute: Callable[[], NDArray]) -> NDArray:
    """Return the result of `compute`, cached on disk.

    Args:
        cache_name: Subdirectory of the cache directory; ends in a format version.
        paths: The input files of `compute`.
        compute: Called on a cache miss.
    """
    key = sha256(os.fsencode("".join(map(get_file_signature, paths)))).hexdigest()[:32]
    path = files.get_cache_directory(cache_name) / f"{key}.npy"
    if not path.exists():
        with files.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, compute())
    return np.load(path)
