import math
import os
import random

import pytest

from jobs.logs import files as log_files
from jobs.monitoring import samples
from skyweb.protocol import Sample


@pytest.fixture(autouse=True)
def log_folder(settings, tmp_path):
    settings.LOG_DIR = tmp_path


def test_a_repeated_chunk_changes_nothing_and_a_gap_is_refused():
    log_files.write(1, 0, b"abcd")
    log_files.write(1, 2, b"cdef")
    log_files.write(1, 0, b"ab")
    with pytest.raises(ValueError, match="gap"):
        log_files.write(1, 7, b"h")
    assert log_files.read(1, 0) == b"abcdef"


def test_the_server_keeps_to_the_log_limit_whatever_a_worker_sends(settings):
    settings.MAX_LOG_BYTES = 1000
    for offset in range(0, 100_000, 1000):
        log_files.write(1, offset, b"x" * 1000)
    assert log_files.size_of(1) <= 1000 + log_files.NOTICE_ROOM + 1000


@pytest.mark.parametrize("seed", range(30))
def test_a_tail_is_the_last_lines(seed, monkeypatch):
    monkeypatch.setattr(log_files, "BLOCK", 7)
    dice = random.Random(seed)
    text = bytes(dice.choices(b"ab\n", k=dice.randint(0, 60)))
    log_files.write(1, 0, text)
    lines = text.splitlines(keepends=True)
    for wanted in range(len(lines) + 3):
        offset, lacking = log_files.start_of_tail(1, wanted)
        assert text[offset:] == b"".join(lines[max(0, len(lines) - wanted) :])
        assert lacking == max(0, wanted - len(lines))


def test_a_tail_reads_only_the_end_of_a_log_that_has_no_newline():
    log_files.write(1, 0, b"\r")
    os.truncate(log_files.path_of(1), 1 << 28)
    assert log_files.start_of_tail(1, 10) == ((1 << 28) - (64 << 20), 0)


def test_samples_stay_few_and_keep_the_whole_span():
    samples.append(Sample(1, 1000.0 + 5 * step, 2.0, 1.0) for step in range(5000))
    points = samples.read(1)
    assert len(points) <= samples.MAX_POINTS
    assert (points[0].at, points[-1].at) == pytest.approx((1000, 25995), abs=100)
    assert all(point.cpus == 2 and math.isnan(point.gpu_use) for point in points)
