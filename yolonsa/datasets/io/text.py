"""Size-limited readers of text and JSON files."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolonsa.errors import YolonsaError

MAX_LABEL_BYTES = 16 * 2**20  # the labels of one image
MAX_INDEX_BYTES = 2 * 2**30  # the labels, or the list, of a whole split
_SHORT_FILE_BYTES = 2**13
_HEAD_BYTES = 2**16


def read_bytes(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
    """Return the file's content. Raises YolonsaError if it is unreadable or over `max_bytes`."""
    try:
        with open(path, "rb", buffering=0) as file:
            if len(head := file.read(_SHORT_FILE_BYTES)) < _SHORT_FILE_BYTES and not file.read(1):
                return head
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise YolonsaError(f"{path}:1: the file is over the limit of {max_bytes // 2**20:,} MiB. Split it.")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise YolonsaError(f"{path}:1: {error.strerror}.") from error


def read_text(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    """Decode a UTF-8, UTF-16 or UTF-32 file, with or without a BOM."""
    content = read_bytes(path, max_bytes)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise YolonsaError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def read_head(path: str) -> str:
    """Return the start of a text file, for recognising its format; empty if the file is unreadable."""
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read(_HEAD_BYTES)
    except OSError:
        return ""
    return content.decode(json.detect_encoding(content), errors="replace")


def read_lines(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """Return (line number, stripped line) for each line that is neither blank nor a comment."""
    lines = enumerate(map(str.strip, read_text(path, max_bytes).splitlines()), 1)
    return [(number, line) for number, line in lines if line and line[0] != "#"]


def read_json(path: str | Path, max_bytes: int, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file. `object_hook` replaces each object as it is parsed, which bounds memory use."""
    try:
        return json.loads(read_text(path, max_bytes), object_hook=object_hook)
    except RecursionError as error:
        raise YolonsaError(f"{path}:1: not valid JSON (nested too deeply).") from error
    except json.JSONDecodeError as error:
        raise YolonsaError(f"{path}:{error.lineno}: not valid JSON ({error.msg}).") from error
