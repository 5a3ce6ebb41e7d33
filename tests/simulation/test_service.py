"""Runs seeded random histories of a pool's updates, rollbacks, broken workers and maintenance."""

import pytest

from tests.simulation.history import run_history
from tests.simulation.service import ServiceHistory
from tests.simulation.test_histories import COUNT, FIRST


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + max(1, COUNT // 8)))
def test_a_pool_stays_in_service(db, seed):
    run_history(seed, ServiceHistory)


@pytest.mark.slow
def test_a_drain_that_passes_to_another_worker_holds_in_the_same_pass(db):
    run_history(83, ServiceHistory)
