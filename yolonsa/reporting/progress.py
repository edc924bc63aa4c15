"""Progress output: a bar on a terminal, and a periodic log record otherwise."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from yolonsa.escaping import escape_unprintable
from yolonsa.terminal import console

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30


def format_duration(seconds: float) -> str:
    """Format `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def open_progress_bar(
    title: str, total: int | None, start: int = 0, *, transient: bool = False
) -> Iterator[Callable[..., None]]:
    """Report progress within the context, if the package logs at level INFO.

    Args:
        title: Label of the task.
        total: Number of items, or None if unknown.
        start: Number of items completed earlier, which the time estimate excludes.
        transient: Whether to omit the completed bar, or the final log record.

    Yields:
        A function that takes the number of completed items, a short status text and, optionally, a new total.
    """
    if console.is_terminal and logger.isEnabledFor(logging.INFO):
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=console, refresh_per_second=2, transient=transient) as bar:
            task = bar.add_task(escape_unprintable(title), total=total, completed=start, status="")
            yield lambda completed, status, total=total: bar.update(
                task, completed=completed, total=total, status=status
            )
        return
    start_time = last_log_time = time.monotonic()

    def log_progress(completed: int, status: str, total: int | None = total) -> None:
        nonlocal last_log_time
        now = time.monotonic()
        if now - last_log_time <= LOG_INTERVAL_SECONDS and (transient or completed != total):
            return
        last_log_time = now
        if total is None:
            logger.info("%s: %d  %s", title, completed, status)
        else:
            remaining_seconds = (now - start_time) / max(1, completed - start) * max(0, total - completed)
            logger.info("%s: %d/%d, %s left  %s", title, completed, total, format_duration(remaining_seconds), status)

    yield log_progress


def track_progress[Item](items: Iterable[Item], title: str, total: float) -> Iterator[Item]:
    """Yield `items` under a transient progress bar. `total` is the expected item count, or 0 if unknown."""
    with open_progress_bar(title, int(total) or None, transient=True) as update_progress:
        for completed, item in enumerate(items, 1):
            yield item
            update_progress(completed, "")
