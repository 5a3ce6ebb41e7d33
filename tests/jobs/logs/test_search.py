import random

import pytest

from jobs.logs import files as log_files
from jobs.logs import follow as follow_logs
from jobs.logs import search as log_search

LOG = 1


@pytest.fixture(autouse=True)
def small_limits(settings, tmp_path, monkeypatch):
    settings.LOG_DIR = tmp_path
    monkeypatch.setattr(log_files, "BLOCK", 16)
    monkeypatch.setattr(log_search, "MAX_BYTES", 100)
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
    lines = ["".join(chance.choices(["x", " ", "é", "Loss", "los"], k=chance.randrange(12))) for _ in range(80)]
    content = "\n".join(lines).encode()
    log_files.write(LOG, 0, content)
    found = find_all("lOSS")
    assert [match.text for match in found] == [line for line in lines if "Loss" in line]
    assert {content[match.offset : match.offset + 4] for match in found} == {b"Loss"}


def test_one_call_reads_a_bounded_stretch():
    log_files.write(LOG, 0, b"x" * 1000 + b"needle")
    assert log_search.search(LOG, "needle") == log_search.Found([], 112, 1006)
    assert [(match.offset, len(match.text)) for match in find_all("needle")] == [(1000, 126)]


def test_the_text_is_no_pattern_and_matches_lose_their_colours():
    log_files.write(LOG, 0, b"abc\n\x1b[31ma.*c\x1b[0m \xff\n")
    assert [match.text for match in find_all("a.*c")] == ["a.*c \ufffd"]


def test_a_tail_in_bytes_spans_logs_and_never_goes_back():
    log_files.write(1, 0, b"x" * 100)
    log_files.write(2, 0, b"x" * 10)
    snapshot = follow_logs.Snapshot([follow_logs.Log(one, 0, "", one, 0, 1, True) for one in (1, 2)], "", "", 0, True)
    fresh, resumed = follow_logs.Cursor(), follow_logs.Cursor(0, {1: 95})
    for cursor in (fresh, resumed):
        cursor.skip_all_but(snapshot, 30)
    assert (fresh.offsets, resumed.offsets) == ({1: 80, 2: 0}, {1: 95, 2: 0})
