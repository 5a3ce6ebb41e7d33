"""The CLI's tables, formatted values and log printing."""

import threading

import pytest

from skyweb.cli import formatting, log_printer
from skyweb.cli.log_printer import MAX_BUFFERED_LINE, LogPrinter
from skyweb.cli.output import print_table
from skyweb.client import LogChunk


def test_a_table_lines_up_wide_characters_and_drops_controls(capsys):
    print_table(["NAME", "N"], [["训练", 0], ["e\u0301", None], ["\x1b[2Ja\nb\u202e", ""]])
    assert capsys.readouterr().out.splitlines() == ["NAME    N", "训练    0", "e\u0301       -", "[2Ja b  -"]


REASON = "Waiting behind job 6: what is free in pool default is kept for it."
NAME = "resnet-fine-tuning-with-a-warm-start"


@pytest.mark.parametrize(
    ("columns", "lines"),
    [
        ("", [f"7   {NAME}  PENDING  {REASON}", f"6   {'训练':34}  RUNNING  -"]),
        ("100", [f"7   {NAME}  PENDING  {REASON[:42]}", " " * 51 + REASON[43:], f"6   {'训练':34}  RUNNING  -"]),
        ("80", [f"7   {NAME}  PENDING", f"    {REASON}", f"6   {'训练':34}  RUNNING"]),
        (
            "40",
            [f"7   {NAME[:24]}...  PENDING", f"    {REASON[:34]}", f"    {REASON[35:]}", f"6   {'训练':25}  RUNNING"],
        ),
    ],
)
def test_a_reason_stays_whole_and_readable_at_any_width(capsys, monkeypatch, columns, lines):
    monkeypatch.setenv("COLUMNS", columns)
    rows = [[7, NAME, "PENDING", REASON], [6, "训练", "RUNNING", None]]
    print_table(["ID", "NAME", "STATUS", "DETAILS"], rows, may_shorten=["NAME"])
    assert capsys.readouterr().out.splitlines()[1:] == lines


def test_a_job_that_starts_promptly_gets_no_notice(capsys, monkeypatch):
    monkeypatch.setattr(log_printer, "WAIT_NOTICE_DELAY", 600)
    printer = LogPrinter({"kind": "task", "tasks": []})
    for status in ("PENDING", "STARTING", "RUNNING", "SUCCEEDED"):
        printer.announce(status, status)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("output", "told"), [(b"", ["No GPU.", "Started."]), (b"epoch 1\n", ["No GPU."])])
def test_a_lasting_wait_is_told_and_its_end_never_interrupts_the_output(monkeypatch, output, told):
    notices, was_told = [], threading.Event()
    monkeypatch.setattr(log_printer, "WAIT_NOTICE_DELAY", 0)
    monkeypatch.setattr(log_printer, "notice", lambda text: (notices.append(text), was_told.set()))
    printer = LogPrinter({"kind": "task", "tasks": []})
    printer.announce("PENDING", "No GPU.")
    assert was_told.wait(30)
    printer.cancel_wait_notice()
    printer.write(LogChunk(0, "train", 1, 0, 1, output))
    printer.announce("RUNNING", "Started.")
    assert notices == told


@pytest.mark.parametrize(
    ("seconds", "text"), [(None, ""), (-1, "0s"), (59.9, "59s"), (61, "1m 1s"), (3660, "1h 1m"), (90_000, "1d 1h")]
)
def test_a_duration_shows_its_two_largest_units(seconds, text):
    assert formatting.duration(seconds) == text


def test_ids_fold_into_ranges():
    assert formatting.id_ranges([9, 3, 4, 5]) == "3-5, 9"


def test_one_writers_bytes_pass_unchanged(capsysbinary):
    printer = LogPrinter({"kind": "task", "tasks": []})
    for data in (b"\xff\x1b[1m10%\r", b"no newline"):
        printer.write(LogChunk(0, "train", 1, 0, 1, data))
    printer.finish_lines()
    assert capsysbinary.readouterr() == (b"\xff\x1b[1m10%\rno newline", b"")


def test_several_writers_give_whole_prefixed_lines(capsysbinary):
    printer = LogPrinter({"kind": "group", "tasks": []})
    for node, data in [(0, b"one \xc3"), (1, b"two\r"), (0, b"\xa9\n\r10%\r20%"), (1, b"\n\n")]:
        printer.write(LogChunk(0, "train", 1, node, 2, data))
    printer.write(LogChunk(1, "serve", 1, 0, 1, b"up\n"))
    printer.finish_lines()
    assert capsysbinary.readouterr().out.decode().splitlines() == [
        "(train, node 0) one é",
        "(train, node 0) 10%",
        "(train, node 1) two",
        "(train, node 1) ",
        "(serve) up",
        "(train, node 0) 20%",
    ]


def test_an_endless_line_is_not_held_for_ever(capsysbinary):
    LogPrinter({"kind": "task", "tasks": []}).write(LogChunk(0, "train", 1, 0, 2, b"x" * MAX_BUFFERED_LINE))
    assert capsysbinary.readouterr().out == b"(node 0) " + b"x" * MAX_BUFFERED_LINE + b"\n"
