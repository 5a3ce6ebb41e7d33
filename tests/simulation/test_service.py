"""Runs seeded random histories of a pool's updates, rollbacks, broken workers and maintenance."""

from collections import Counter

import pytest

from tests.simulation.history import run_history
from tests.simulation.service import ServiceHistory
from tests.simulation.test_histories import COUNT, FIRST

RULES = {"ran on an old version", "rolled back", "blamed", "started before a drain", "safe"}


@pytest.mark.slow
def test_a_pool_stays_in_service(db):
    seeds = range(FIRST, FIRST + (COUNT if COUNT == 1 else max(8, COUNT // 4)))
    seen = sum((run_history(seed, ServiceHistory).invariants.seen for seed in seeds), Counter())
    assert len(seeds) == 1 or seen.keys() == RULES
