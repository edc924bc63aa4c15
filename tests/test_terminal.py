import logging
import sys
from io import StringIO

import pytest
from rich.table import Table

from yolonsa import YolonsaError
from yolonsa.reporting.progress import open_progress_bar, track_progress
from yolonsa.terminal import console, format_table, log_to_console, package_logger, suppress_output

logger = logging.getLogger("yolonsa.example")


def test_records_are_printed_verbatim_once_and_only_within_the_context(capsys):
    with log_to_console():
        with log_to_console():
            logger.info("[red]100%s :smile:")
        logger.info("%s", "outer")
    logger.info("after")
    assert capsys.readouterr().out == "[red]100%s :smile:\nouter\n"
    assert (package_logger.level, package_logger.handlers, package_logger.propagate) == (logging.NOTSET, [], True)


@pytest.mark.parametrize("logger_name", ["root", "yolonsa"])
def test_console_handler_of_the_caller_replaces_the_default_output(logger_name, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(logger_name), "handlers", [logging.StreamHandler(sys.stderr)])
    with log_to_console():
        logger.info("line")
    assert capsys.readouterr() == ("", "line\n")


def test_other_handlers_of_the_caller_receive_the_printed_records(capsys, caplog):
    with log_to_console():
        logger.info("line")
    assert (capsys.readouterr().out, caplog.messages) == ("line\n", ["line"])


def test_root_handler_added_by_a_dependency_does_not_redirect_the_output(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with log_to_console():
        logging.basicConfig()
        logger.info("line")
    assert capsys.readouterr() == ("line\n", "")


def test_suppress_output_hides_records_and_progress_until_it_exits(capsys):
    with log_to_console():
        with suppress_output(), log_to_console(), open_progress_bar("hidden", 1) as update_progress:
            logger.warning("hidden")
            update_progress(1, "")
        with open_progress_bar("50% [b]", 1) as update_progress:
            update_progress(1, "loss 1.00")
    assert capsys.readouterr().out == "50% [b]: 1/1, 0:00:00 left  loss 1.00\n"


@pytest.mark.parametrize("total", [0, 3])
def test_track_progress_yields_every_item_and_logs_nothing_for_a_short_task(total, capsys):
    with log_to_console():
        assert list(track_progress("abc", "letters", total)) == ["a", "b", "c"]
    assert capsys.readouterr().out == ""


def test_table_keeps_markup_as_text_and_is_not_wrapped_outside_a_terminal():
    table = Table("class", "description", box=None, pad_edge=False)
    table.add_row("[red]", description := " ".join(["word"] * 60))
    assert format_table(table).splitlines() == ["class  description", f"[red]  {description}"]


CONTROL_NAME, ESCAPED_NAME = "a\x1b]0;b\x07\r\x9b", r"a\x1b]0;b\x07\r\x9b"


def test_control_characters_are_escaped_in_records_tables_and_errors(capsys):
    table = Table(CONTROL_NAME, "n", box=None, pad_edge=False)
    table.add_row(CONTROL_NAME, "1")
    with log_to_console():
        logger.info("%s", CONTROL_NAME)
        logger.info(format_table(table))
    assert capsys.readouterr().out == f"{ESCAPED_NAME}\n{ESCAPED_NAME}  n\n{ESCAPED_NAME}  1\n"
    assert str(YolonsaError(CONTROL_NAME)) == ESCAPED_NAME


@pytest.mark.parametrize("logger_name", ["root", "yolonsa"])
def test_control_characters_are_escaped_for_a_handler_of_the_caller(logger_name, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(logger_name), "handlers", [logging.StreamHandler(sys.stderr)])
    with log_to_console():
        logger.info("%s", CONTROL_NAME)
    assert capsys.readouterr().err == f"{ESCAPED_NAME}\n"


def test_control_characters_are_escaped_in_a_progress_bar(monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := StringIO())
    monkeypatch.setattr(type(console), "is_terminal", True)
    with log_to_console(), open_progress_bar(CONTROL_NAME, 1):
        pass
    assert ESCAPED_NAME in output.getvalue() and "\x1b]" not in output.getvalue()
