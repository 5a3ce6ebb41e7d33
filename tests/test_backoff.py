"""Exponential backoff."""

from itertools import islice

from skyweb import backoff


def test_the_delay_doubles_up_to_its_limit():
    assert list(islice(backoff.delays(first=0.5, limit=5), 6)) == [0.5, 1, 2, 4, 5, 5]


def test_a_huge_retry_count_gives_the_limit():
    assert backoff.delay(10**6, limit=3600) == 3600
