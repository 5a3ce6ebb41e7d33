"""The rate and the time left, against runs whose true figures are known."""

import heapq
import random

import pytest

from jobs.listing.pace import Run, estimate


def schedule(lengths, slots, start=0.0):
    free, runs = [start] * slots, []
    for length in lengths:
        began = heapq.heappop(free)
        runs.append(Run(began + length, began))
        heapq.heappush(free, began + length + 0.01)
    return runs


def seen_at(now, runs):
    ended = sorted((run for run in runs if run.end <= now), reverse=True)[:2000]
    running = [run.start for run in runs if run.start <= now < run.end]
    return estimate(ended, running, sum(run.start > now for run in runs), now)


@pytest.mark.parametrize(
    ("jobs", "slots", "seconds", "spread"),
    [(200, 3, 2, 0.5), (32, 8, 3600, 0), (17, 8, 600, 0), (5000, 4, 0.005, 0.5), (15000, 3000, 60, 0.1)],
)
def test_streams_and_waves(jobs, slots, seconds, spread):
    chance = random.Random(0)
    runs = schedule([seconds * chance.uniform(1 - spread, 1 + spread) for _ in range(jobs)], slots)
    end = max(runs).end
    for now in (0.35 * end, 0.51 * end, 0.6 * end):
        rate, time_left = seen_at(now, runs)
        assert rate == pytest.approx(slots / (seconds + 0.01), rel=0.15)
        assert time_left == pytest.approx(end - now, rel=0.2)


@pytest.mark.parametrize("resumed", [15, 5000])
def test_time_in_the_queue_does_not_count(resumed):
    runs = schedule([2] * 10, 2) + schedule([2] * 50, 2, start=resumed)
    assert seen_at(resumed + 3, runs) == pytest.approx((1, 47), rel=0.05)


def test_a_pause_before_every_job_does_count():
    runs = [Run(40 * number + 10, 40 * number) for number in range(100)]
    assert seen_at(2005, runs) == pytest.approx((1 / 40, 1965), rel=0.05)


def test_the_rate_follows_a_pool_that_grows():
    runs = schedule([1] * 300, 1) + schedule([1] * 2000, 10, start=303)
    assert seen_at(330, runs)[0] == pytest.approx(10, rel=0.05)


def test_the_last_job_takes_its_whole_time():
    assert seen_at(700, schedule([600] * 9, 8))[1] == pytest.approx(500, abs=1)


def test_there_is_no_estimate_without_evidence():
    assert seen_at(5, schedule([2] * 50, 1)) == (None, None), "too few have ended"
    assert seen_at(60, schedule([2] * 10 + [9999] * 2 + [2] * 10, 2)) == (None, None), "those that run hang"
    assert seen_at(60, schedule([9999] + [2] * 30, 2))[1] is None, "the last one hangs"
    assert estimate([Run(9000, 8999)] * 5, [99], 5, 100) == (None, None), "the clock was set back"
