import random

import pytest

from jobs.logs import files as log_files
from jobs.logs import follow as follow_logs
from jobs.logs import search as log_search
from skyweb.agent.logs.terminal import strip_escapes

LOG = 1


@pytest.fixture(autouse=True)
def small_limits(settings, tmp_path, monkeypatch):
    settings.LOG_DIR = tmp_path
    monkeypatch.setattr(log_files, "BLOCK", 128)
    monkeypatch.setattr(log_search, "OVERLAP", 32)
    monkeypatch.setattr(log_search, "MAX_BYTES", 300)
    monkeypatch.setattr(log_search, "MAX_MATCHES", 3)


def find_all(text):
    found, offset = [], 0
    while offset is not None:
        part = log_search.search(LOG, text, offset)
        assert len(part.matches) <= 3
        found, offset = found + part.matches, part.next
    return found


@pytest.mark.parametrize("seed", range(10))
def test_each_matching_line_is_found_once_wherever_the_blocks_fall(seed):
    chance = random.Random(seed)
    words = ["x", " ", "é", "Loss", "los", "\x1b[1mLo\x1b[0mss"]
    lines = ["".join(chance.choices(words, k=chance.randrange(8))) for _ in range(80)]
    content = chance.choice(["\n", "\r\n"]).join(lines).encode()
    log_files.write(LOG, 0, content)
    found = find_all("lOSS")
    assert [match.text for match in found] == [line for line in map(strip_escapes, lines) if "Loss" in line]
    assert {content[match.offset : match.offset + 2] for match in found} == {b"Lo"}


def test_one_call_reads_a_bounded_stretch():
    log_files.write(LOG, 0, b"x" * 1000 + b"needle")
    assert log_search.search(LOG, "needle") == log_search.Found([], 384, 1006)
    assert [match.offset for match in find_all("needle")] == [1000]


@pytest.mark.parametrize(
    "output, shown, unseen",
    [
        (b"abc\n\x1b[31ma.*c\x1b[0m \xff\n", "a.*c \ufffd", "31m"),
        (b"\x1b[1;31mError\x1b(B\x1b[m: no\0 disk\x1b[3", "Error: no disk", "[3"),
        (b"\x1b]8;;http://target\x1b\\a link\x1b]8;;\x07 here", "a link here", "target"),
        (b"one\rtwo\nnone\rOUT OF\x1b[CMEMORY \xff\n", "OUT OF MEMORY \ufffd", "none"),
        (b"step 1\rstep 2\r\n", "step 2", "step 1"),
        (b"long line\rshort\n", "shortline", "long"),
        (b"long line\r\x1b[Kshort\n", "short", "line"),
        (b"1/2\b\b\b2/2\x1b[2Cdone", "2/2  done", "1/2"),
        (b"inner 9\x1b[A\router 2", "inner 9", "9outer"),
        (b"".join(b"\rstep %d" % step for step in range(1000)) + b"\n", "step 999", "step 1"),
    ],
    ids=range(10),
)
def test_what_a_reader_sees_is_found_and_nothing_else(output, shown, unseen):
    log_files.write(LOG, 0, output)
    assert [match.text for match in find_all(shown.removesuffix("\ufffd"))] == [shown]
    assert find_all(unseen) == []


def test_a_line_longer_than_a_block_matches_once_wherever_its_codes_are_cut():
    for indent in range(130):
        log_files.write(indent + 2, 0, b"x" * indent + b"\x1b[31mnee\x1b[32mdle" + b"\x1b[33m." * 20)
        assert [match.offset for match in log_search.search(indent + 2, "needle").matches] == [indent + 5]
        assert not any(log_search.search(indent + 2, code).matches for code in "m3[")


def test_the_command_prints_matches_as_text(server):
    job_id = server.until(server.launch(r"run: printf 'fine\n\033[31mErr\033[0mor\n'"))["job_id"]
    assert server.cli("jobs", "logs", job_id, "--search=error", check=True).stdout == "Error\n"
    assert server.cli("jobs", "logs", job_id, "--search=error", "--tail=1").returncode == 2


def test_a_tail_in_bytes_spans_logs_and_never_goes_back():
    log_files.write(1, 0, b"x" * 100)
    log_files.write(2, 0, b"x" * 10)
    snapshot = follow_logs.Snapshot([follow_logs.Log(one, 0, "", one, 0, 1, True) for one in (1, 2)], "", "", 0, True)
    fresh, resumed = follow_logs.Cursor(), follow_logs.Cursor(0, {1: 95})
    for cursor in (fresh, resumed):
        cursor.skip_all_but(snapshot, 30)
    assert (fresh.offsets, resumed.offsets) == ({1: 80, 2: 0}, {1: 95, 2: 0})
