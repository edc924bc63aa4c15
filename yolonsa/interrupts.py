"""Graceful shutdown: Ctrl-C and termination signals in this process, and their forwarding to worker processes."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

TERMINATION_SIGNAL_NAMES = ("SIGTERM", "SIGHUP", "SIGBREAK")  # each platform has two of them


@dataclass
class InterruptHandler:
    """A signal handler that raises `KeyboardInterrupt` for the first signal, and for each further Ctrl-C.

    Further termination signals are ignored: shells and job schedulers send several, which must not abort a save.

    Attributes:
        is_requested: Whether a signal has arrived.
        is_deferred: Whether the first signal only sets `is_requested`.
    """

    is_requested: bool = False
    is_deferred: bool = False

    def __call__(self, signal_number: int, _frame: object) -> None:
        """Handle one signal."""
        should_raise = signal_number == signal.SIGINT if self.is_requested else not self.is_deferred
        self.is_requested = True
        if should_raise:
            raise KeyboardInterrupt


@contextmanager
def handle_interrupts() -> Iterator[InterruptHandler]:
    """Treat termination signals as Ctrl-C within the context, which may be nested or used as a decorator.

    A termination signal that the process ignores, as under `nohup`, or already handles keeps its disposition.
    Outside the main thread, no handler is installed.
    """
    if threading.current_thread() is not threading.main_thread():
        yield InterruptHandler()
    elif isinstance(handler := signal.getsignal(signal.SIGINT), InterruptHandler):
        yield handler
    else:
        handler = InterruptHandler()
        numbers = [getattr(signal, name) for name in TERMINATION_SIGNAL_NAMES if hasattr(signal, name)]
        unhandled_numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
        with ExitStack() as stack:
            for number in (signal.SIGINT, *unhandled_numbers):
                stack.callback(signal.signal, number, signal.signal(number, handler))
            yield handler


def start_worker(
    module: str, arguments: Sequence[object], environment: Mapping[str, str], output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start a process that runs `module`, which must enter `follow_parent_process`.

    Its standard input is the control channel, because Windows cannot send a catchable signal to one process. It is
    detached from the terminal, so that it receives Ctrl-C only through `interrupt_worker`.

    Args:
        module: The name to pass to `python -m`.
        arguments: Its command-line arguments.
        environment: All its environment variables.
        output: Receives its standard output and standard error. By default, both are inherited.
    """
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        start_new_session=True,  # ignored on Windows
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def interrupt_worker(worker: subprocess.Popen[bytes]) -> None:
    """Make a process of `start_worker` save and exit, unless it has exited already."""
    assert worker.stdin
    with suppress(OSError):
        worker.stdin.write(b"\n")


@contextmanager
def follow_parent_process() -> Iterator[None]:
    """In a worker, raise SIGTERM on `interrupt_worker`, and exit at once when the parent exits or closes the pipe."""
    # On Windows, a pending read of descriptor 0 blocks the loading of extension modules.
    descriptor = os.dup(0)
    with open(os.devnull, "rb") as null_file:
        os.dup2(null_file.fileno(), 0)

    def read_commands() -> None:
        while os.read(descriptor, 1):
            signal.raise_signal(signal.SIGTERM)
        os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an ignored signal is inherited from the parent
    with handle_interrupts():
        threading.Thread(target=read_commands, daemon=True).start()
        yield
