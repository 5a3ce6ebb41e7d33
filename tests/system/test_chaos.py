"""A short run of chaos.py."""

import pytest

from tests.support.partition import Namespace
from tests.support.postgres import find_programs
from tests.system import chaos


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_job_or_checkpoint_is_lost_through_kills_full_disks_and_a_partition():
    if lacking := Namespace.lacks() + ["initdb"] * (not find_programs()):
        pytest.skip(f"needs {', '.join(lacking)}")
    summary = chaos.run(jobs=160, kills=10, seed=1, partitions=1, full_disks=2, say=print)
    assert not summary.faults, str(summary)
    assert summary.figures["jobs"] == 160
    assert summary.figures["evictions in a write"] >= 5 and summary.figures["recoveries with a checkpoint"]
    assert all(kind in summary.figures["kills"] for kind in ("web", "scheduler", "agent", "postgres"))
