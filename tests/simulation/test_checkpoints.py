"""Runs seeded random histories in which the jobs write checkpoints."""

import pytest

from tests.simulation.checkpoints import CheckpointHistory
from tests.simulation.history import run_history
from tests.simulation.test_histories import COUNT, FIRST


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + max(1, COUNT // 4)))
def test_every_attempt_is_given_a_checkpoint_that_its_job_wrote(db, seed):
    run_history(seed, CheckpointHistory)
