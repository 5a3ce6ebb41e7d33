"""Runs seeded random histories, and checks the invariants in each."""

import os

import pytest

from tests.simulation.history import run_history

QUICK, CHUNK = 15, 5
FIRST = int(os.environ.get("SKYWEB_TEST_SEED", 0))
COUNT = int(os.environ.get("SKYWEB_TEST_HISTORIES", 1 if "SKYWEB_TEST_SEED" in os.environ else QUICK))
SEEDS = range(FIRST, FIRST + COUNT)
CHUNKS = [
    pytest.param(SEEDS[start : start + CHUNK], marks=[pytest.mark.slow] if start >= QUICK else [])
    for start in range(0, COUNT, CHUNK)
]


@pytest.mark.parametrize("seeds", CHUNKS, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")
def test_every_invariant_holds_through_random_faults(db, seeds):
    for seed in seeds:
        run_history(seed)
