"""A log's size limit, and its overflow into memory."""

import os
import random
import re
from pathlib import Path

import pytest

from skyweb.agent.logs import logfile
from skyweb.agent.logs.joblog import JobLog
from skyweb.agent.logs.logfile import LogFile

OUTPUT = b"".join(b"%d\n" % number for number in range(3000))


@pytest.fixture
def file(tmp_path):
    """A log whose folder is missing at first, to simulate a disk that cannot be written."""
    made = LogFile(str(tmp_path / "disk/log"), os.urandom(8).hex(), 1)
    yield made
    Path(made.overflow_path).unlink(missing_ok=True)


def make_disk_writable(file):
    Path(file.path).parent.mkdir()


def write(log, output):
    chance = random.Random(0)
    while output:
        size = chance.randint(1, 900)
        log.write(output[:size])
        output = output[size:]


def read(file):
    text = b""
    while len(text) < file.size():
        text += file.read(len(text), 1000)
    return text


@pytest.mark.parametrize("size", [0, 2999, 3001, 4000])
def test_a_log_within_the_limit_is_whole(file, size):
    make_disk_writable(file)
    write(log := JobLog(file, [], limit=4000), OUTPUT[:size])
    log.close()
    assert read(file) == OUTPUT[:size]


@pytest.mark.parametrize("size", [4001, len(OUTPUT)])
def test_a_log_past_the_limit_keeps_its_start_and_its_end(file, size):
    make_disk_writable(file)
    write(log := JobLog(file, [], limit=4000), OUTPUT[:size])
    assert read(file).endswith(b"limit of 4,000 bytes; its end follows when the job ends]\n")
    log.close()
    start, _, _, left_out, end = re.split(rb"\n\[skyweb: (.*)\]\n", read(file))
    assert (start, end) == (OUTPUT[:3000], OUTPUT[size - 1000 : size])
    assert left_out.decode() == f"{size - 4000:,} bytes are left out here"


def test_a_log_goes_on_in_memory_and_moves_back_to_the_disk(file):
    write(log := JobLog(file, [], limit=1 << 20), OUTPUT[:5000])
    assert read(file) == OUTPUT[:5000]
    make_disk_writable(file)
    write(log, OUTPUT[5000:])
    log.close()
    assert Path(file.path).read_bytes() == read(file) == OUTPUT
    assert not Path(file.overflow_path).exists()


def test_a_log_with_no_room_anywhere_says_what_it_lacks(file, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_OVERFLOW", 2000)
    write(log := JobLog(file, [], limit=20_000), OUTPUT)
    make_disk_writable(file)
    log.close()
    start, left_out, end = re.split(rb"\n\[skyweb: ([\d,]+) bytes are left out here\]\n", read(file))
    assert (start, end) == (OUTPUT[: len(start)], OUTPUT[-5000:])
    assert len(start) + int(left_out.replace(b",", b"")) + len(end) == len(OUTPUT)
