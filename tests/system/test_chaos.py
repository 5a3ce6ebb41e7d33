"""A short run of chaos.py."""

import pytest

from tests.support.partition import Namespace
from tests.support.postgres import find_programs
from tests.system import chaos


@pytest.mark.slow
def test_no_job_is_lost_or_run_twice_through_kills_and_a_partition():
    if lacking := Namespace.lacks() + ["initdb"] * (not find_programs()):
        pytest.skip(f"needs {', '.join(lacking)}")
    summary = chaos.run(jobs=160, kills=10, seed=1, partitions=1, say=print)
    assert not summary.faults, summary
    assert summary.figures["jobs"] == 160
    assert all(kind in summary.figures["kills"] for kind in ("web", "scheduler", "agent", "postgres"))
