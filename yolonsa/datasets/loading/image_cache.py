"""A cache that decodes each image once per run."""

import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.damage import report_damaged_image
from yolonsa.datasets.io.images import extract_tile, read_image, verify_image
from yolonsa.datasets.io.tiles import get_file_path, split_tile_path
from yolonsa.errors import YolonsaError
from yolonsa.files import get_cache_directory

_Key = tuple[str, int, tuple[int, int]]  # path, imgsz and batch shape


class ImageCache:
    """Resized images in an unlinked temporary file, which the OS caches in memory and frees on exit.

    A full cache keeps its images, which suits a uniform shuffle. Once it has held a tile, it is a ring buffer that
    evicts the oldest entries, because the tiles of one image are sampled close together.

    Attributes:
        damaged: The error message of each image that could not be read.
    """

    def __init__(self, gibibytes: float) -> None:
        directory = get_cache_directory("images")
        self._capacity_bytes = min(gibibytes * 2**30, shutil.disk_usage(directory).free / 2)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 - closed by `close`
        self._entries: OrderedDict[_Key, tuple[int, tuple[int, ...]]] = OrderedDict()  # offset and shape, oldest first
        self._write_offset = 0
        self._is_ring_buffer = False
        self._last_decoded: dict[str, NDArray[np.uint8]] = {}  # one full-resolution image, for consecutive tiles
        self.damaged: dict[str, str] = {}
        self._lock = Lock()
        self._decode_locks: dict[str, Lock] = {}

    def close(self) -> None:
        """Release the temporary file."""
        self._file.close()
        self._last_decoded = {}

    def read(
        self, path: str, imgsz: int, batch_shape: tuple[int, int], sibling_paths: Sequence[str] = ()
    ) -> NDArray[np.uint8] | None:
        """Return (H, W, 3) pixels with a long side of `imgsz`, or less if they would not fit `batch_shape`.

        An image with a transparent background has a fourth channel, as with `keep_alpha` of `read_image`.
        A damaged image gives None, and is logged once. If `path` is an uncached tile, the tiles `sibling_paths` of the
        same file are cached from the same decoding.
        """
        key = (path, imgsz, batch_shape)
        if (image := self._load_entry(key)) is not None:
            return image
        file, tile = split_tile_path(path)
        try:
            if tile:
                return self._read_tile(key, sibling_paths)
            height, width = verify_image(path)
            max_long_side = int(max(height, width) * min(batch_shape[0] / height, batch_shape[1] / width) + 1e-6)
            image = read_image(path, min(imgsz, max_long_side), keep_alpha=True)
        except YolonsaError as error:
            message = str(error)
            if self.damaged.setdefault(file, message) is message:
                report_damaged_image(file, error)
            self.damaged[path] = self.damaged[file]
            return None
        return self._store_entry(key, image)

    def _read_tile(self, key: _Key, sibling_paths: Sequence[str]) -> NDArray[np.uint8]:
        path, imgsz, batch_shape = key
        file, self._is_ring_buffer = get_file_path(path), True
        with self._decode_locks.setdefault(file, Lock()):
            if (image := self._load_entry(key)) is not None:  # another thread has decoded the file meanwhile
                return image
            if (pixels := self._last_decoded.get(file)) is None:
                verify_image(file)
                pixels = read_image(file, keep_alpha=True)
                self._last_decoded = {file: pixels}

            def store_tile(tile_path: str) -> NDArray[np.uint8]:
                image = extract_tile(pixels, tile_path, min(imgsz, *batch_shape))
                return self._store_entry((tile_path, imgsz, batch_shape), image)

            for sibling_path in sibling_paths if self._capacity_bytes else ():
                if sibling_path != path and (sibling_path, imgsz, batch_shape) not in self._entries:
                    store_tile(sibling_path)
            return store_tile(path)

    def _load_entry(self, key: _Key) -> NDArray[np.uint8] | None:
        with self._lock:
            if key not in self._entries:
                return None
            offset, shape = self._entries[key]
            image = np.empty(shape, np.uint8)
            self._file.seek(offset)
            self._file.readinto(image.data)
            return image

    def _store_entry(self, key: _Key, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return `image` cropped to the batch shape of `key`, and cache it if it fits."""
        image = np.ascontiguousarray(image[: key[2][0], : key[2][1]])
        with self._lock:
            if key in self._entries or image.nbytes > self._capacity_bytes:
                return image
            if self._write_offset + image.nbytes > self._capacity_bytes:
                if not self._is_ring_buffer:
                    return image
                self._evict_entries(self._capacity_bytes)
                self._write_offset = 0
            self._evict_entries(self._write_offset + image.nbytes)
            self._file.seek(self._write_offset)
            self._file.write(image.data)
            self._entries[key] = (self._write_offset, image.shape)
            self._write_offset += image.nbytes
        return image

    def _evict_entries(self, stop_offset: float) -> None:
        """Remove the entries that start between the write offset and `stop_offset`. They are the oldest."""
        while self._entries and self._write_offset <= next(iter(self._entries.values()))[0] < stop_offset:
            self._entries.popitem(last=False)
