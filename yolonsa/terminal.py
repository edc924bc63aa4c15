"""Console output of the `yolonsa` logger. Messages are printed without markup, and with control characters escaped."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import StringIO
from typing import IO, Any, override

from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table
from rich.text import Text

from yolonsa.escaping import escape_lines

UNBOUNDED_WIDTH = 10_000


class _FaultTolerantStream:
    """A text stream that discards its output after a failed write, as to a closed pipe or a disconnected terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            # The text stays buffered, so every later flush would fail too, including the one at exit.
            with open(os.devnull, "wb") as null_file:
                os.dup2(null_file.fileno(), self.stream.fileno())


class _SafeConsole(Console):
    """A console that escapes control characters in strings and table cells, and survives the loss of its stream."""

    @property  # type: ignore[misc]
    @override
    def file(self) -> Any:
        return _FaultTolerantStream(super().file)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_lines(text), **options)


console = _SafeConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
package_logger = logging.getLogger("yolonsa")


def _is_console_handler(handler: logging.Handler) -> bool:
    """Return whether `handler` writes to standard output or standard error."""
    standard_streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, RichHandler) or (
        isinstance(handler, logging.StreamHandler) and handler.stream in standard_streams
    )


class _ConsoleHandler(logging.Handler):
    """Prints each record that no console handler of the calling program prints, and escapes it for those handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if (escaped_message := escape_lines(message)) != message:
            record.msg, record.args = escaped_message, None
        handlers = package_logger.handlers + (logging.root.handlers if package_logger.propagate else [])
        if not any(_is_console_handler(handler) and record.levelno >= handler.level for handler in handlers):
            console.print(self.format(record))


_CONSOLE_HANDLER = _ConsoleHandler()


@contextmanager
def _set_log_level(level: int) -> Iterator[None]:
    previous_level = package_logger.level
    package_logger.setLevel(level)
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print the package's log records to standard output within the context, which may be nested.

    The level is INFO unless the caller has set one on the `yolonsa` logger. Records still propagate to the caller's
    handlers; if one of those writes to the console, it replaces this output.
    """
    with ExitStack() as stack:
        if package_logger.level == logging.NOTSET:
            stack.enter_context(_set_log_level(logging.INFO))
        if _CONSOLE_HANDLER not in package_logger.handlers:
            package_logger.handlers = [_CONSOLE_HANDLER, *package_logger.handlers]
            stack.callback(package_logger.removeHandler, _CONSOLE_HANDLER)
        if not logging.root.handlers:
            # A dependency that calls logging.warning() implicitly adds a root handler, which must not take over.
            stack.callback(setattr, package_logger, "propagate", package_logger.propagate)
            package_logger.propagate = False
        yield


@contextmanager
def suppress_output() -> Iterator[None]:
    """Disable progress bars and the package's log records below ERROR within the context."""
    with _set_log_level(logging.ERROR):
        yield


def format_table(table: Table) -> str:
    """Render `table` as plain text, wrapped to the terminal's width. Output to a file or pipe is not wrapped."""
    buffer = StringIO()
    renderer = _SafeConsole(
        file=buffer,
        width=console.width if console.is_terminal else UNBOUNDED_WIDTH,
        force_terminal=False,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )
    renderer.print(table, crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
