"""Hashes of records, which tell whether the data of a run or a cached stage has changed."""

import os
from functools import lru_cache
from hashlib import sha256

from yolonsa.datasets.io.array_cache import get_file_signature
from yolonsa.datasets.io.bit_depth import get_intensity_ranges
from yolonsa.datasets.io.tiles import get_file_path
from yolonsa.datasets.records import Record

LEGACY_FINGERPRINT_LENGTH = 16
_FINGERPRINT_LENGTH = 24
_SAMPLE_BYTES = 2048
_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif", ".avif")


def compute_fingerprint(records: list[Record]) -> str:
    """Return a hash of the labels, and of each image's path and content. Modification times have no effect."""
    digest, sample_content = sha256(), lru_cache(maxsize=1)(_sample_content)  # the tiles of a file are consecutive
    for record in records:
        size, content = sample_content(get_file_path(record.image))
        ranges = get_intensity_ranges(record.image)
        digest.update(os.fsencode(f"{record.image} {size} {ranges} {record.labelled} {len(record.boxes)}"))
        digest.update(content + record.boxes.tobytes() + record.classes.tobytes())
        for marker, array in ((b"a", record.annotated), (b"r", record.region_classes)):
            if array is not None:
                digest.update(marker + array.tobytes())
        if record.weight != 1:
            digest.update(f"w{record.weight:.9g}".encode())
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def compute_legacy_fingerprint(records: list[Record]) -> str:
    """Return the hash that runs of release 0.3.0 stored, which covers modification times instead of content."""
    digest = sha256()
    for record in records:
        digest.update(os.fsencode(f"{get_file_signature(record.image)}{record.labelled} {len(record.boxes)}"))
        digest.update(record.boxes.tobytes() + record.classes.tobytes())
    return digest.hexdigest()[:LEGACY_FINGERPRINT_LENGTH]


def _sample_content(image: str) -> tuple[int, bytes]:
    """Return the file's size, and bytes that change with its pixels.

    Any edit shifts the rest of a compressed stream, so its two ends stand for it. Other files are read whole.
    """
    try:
        with open(image, "rb", buffering=0) as file:
            if not image.lower().endswith(_COMPRESSED_SUFFIXES):
                return len(content := file.readall()), content
            head, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(len(head), size - _SAMPLE_BYTES))
            return size, head + file.read(_SAMPLE_BYTES)
    except OSError:
        return -1, b""
