"""Escaping of users' text, such as file and class names, for terminals, reports and printed commands."""

import os
import re
import shlex
import subprocess

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: object) -> str:
    """Return `text` with control characters escaped, because terminals interpret them and SVG forbids them."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: str) -> str:
    """Apply `escape_unprintable` to each line of `text`."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


def format_command(verb: str, **keys: object) -> str:
    """Return the command line that runs `verb` with `keys`, quoted for this platform's shell."""
    arguments = ["yolonsa", verb, *(f"{key}={value}" for key, value in keys.items())]
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)
