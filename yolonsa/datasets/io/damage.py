"""Reports images that turn out to be unreadable after validation, from any thread."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from yolonsa.errors import YolonsaError

logger = logging.getLogger(__name__)

MAX_NAMED_COUNT = 20

_lock = Lock()
_collectors: dict[object, dict[str, str]] = {}  # not a ContextVar, which the decoding threads would not inherit


@contextmanager
def collect_damaged_images() -> Iterator[dict[str, str]]:
    """Yield a dictionary that receives the error message of each image reported within the context, by path."""
    with _lock:
        messages = _collectors[key := object()] = {}
    try:
        yield messages
    finally:
        with _lock:
            del _collectors[key]


def report_damaged_image(path: str, error: YolonsaError) -> None:
    """Add `path` to each active collector, and log it unless one of them has it already."""
    with _lock:
        if not any(path in messages for messages in _collectors.values()):
            logger.warning("Skipped: %s", error)
        for messages in _collectors.values():
            messages[str(path)] = str(error)


def format_damage_notes(messages: dict[str, str]) -> list[str]:
    """Return a line for each of the first `MAX_NAMED_COUNT` images, and one that counts the rest."""
    notes = [f"Skipped: {messages[path]}" for path in sorted(messages)[:MAX_NAMED_COUNT]]
    extra_count = len(messages) - len(notes)
    return notes + [f"Skipped: {extra_count:,} more unreadable images."] * bool(extra_count)
