"""Checksums that identify labels which a model wrote and nobody has edited.

The checksum is stored inside the labels, so it survives copying and renaming, and any edit invalidates it.
"""

import zlib
from collections.abc import Iterable, Sequence

COCO_CHECKSUM_KEY = "prediction_checksum"  # a key of each entry of `images`
_CHECKSUM_DIGITS = 10
_DECIMAL_PLACES = 6


def mark_yolo_text(text: str) -> str:
    """Append a checksum of all values as extra decimal places of the last one, which changes it by under 1e-6.

    Args:
        text: YOLO rows whose coordinates have six decimal places. Empty text cannot be marked, so a writer omits
            the file of an image without detections.
    """
    return f"{text.rstrip()}{_compute_checksum(text.split())}\n" if text.strip() else text


def is_marked_yolo_text(text: str) -> bool:
    """Return whether `text` has the values that `mark_yolo_text` returned, whatever its whitespace."""
    text = text.rstrip()
    checksum = text[-_CHECKSUM_DIGITS:]
    has_mark = text[-_CHECKSUM_DIGITS - _DECIMAL_PLACES :].isdigit()
    return has_mark and checksum == _compute_checksum(text[:-_CHECKSUM_DIGITS].split())


def compute_coco_checksum(annotations: Iterable[tuple[object, Sequence[float]]]) -> str:
    """Return the value of COCO_CHECKSUM_KEY for an image with these (category_id, bbox) `annotations`."""
    return _compute_checksum(sorted(f"{category_id} {list(map(float, bbox))}" for category_id, bbox in annotations))


def _compute_checksum(tokens: list[str]) -> str:
    return f"{zlib.crc32(' '.join(tokens).encode()):0{_CHECKSUM_DIGITS}d}"
