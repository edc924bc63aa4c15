import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from yolonsa.interrupts import handle_interrupts


@pytest.fixture(autouse=True)
def _use_default_handlers():
    previous_handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_first_signal_raises_and_handlers_are_restored(number):
    previous_handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt), handle_interrupts(), handle_interrupts():
        signal.raise_signal(number)
    assert signal.getsignal(number) == previous_handler


def test_only_a_repeated_ctrl_c_aborts_a_deferred_interrupt():
    with handle_interrupts() as handler:
        handler.is_deferred = True
        for number in (signal.SIGHUP, signal.SIGHUP, signal.SIGTERM):
            signal.raise_signal(number)
        assert handler.is_requested
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_nohup_and_a_handler_of_the_caller_are_kept():
    received = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    with handle_interrupts() as handler:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM] and not handler.is_requested


def test_no_handler_is_installed_outside_the_main_thread():
    with ThreadPoolExecutor(1) as executor:
        get_handler = handle_interrupts()(lambda: signal.getsignal(signal.SIGTERM))
        assert executor.submit(get_handler).result() == signal.SIG_DFL


def test_platform_without_sighup_is_supported(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    with pytest.raises(KeyboardInterrupt), handle_interrupts():
        signal.raise_signal(signal.SIGTERM)


def test_worker_exits_when_its_parent_closes_the_pipe():
    script = "import time\nfrom yolonsa.interrupts import *\nwith follow_parent_process(): time.sleep(600)"
    process = subprocess.run([sys.executable, "-c", script], input=b"", timeout=60, capture_output=True)
    assert (process.returncode, process.stderr) == (1, b"")
