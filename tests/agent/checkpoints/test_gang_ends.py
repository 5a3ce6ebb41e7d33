"""What a gang recovers from if it ends before its first round, with real agents and the default save interval."""

import pytest

from tests.agent.checkpoints.test_gang_recovery import gang, whole  # noqa: F401
from tests.support.harness import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gang_ends")]


@pytest.fixture(scope="module")
def server():
    with Deployment() as made:
        yield made.apart()


def test_a_checkpoint_is_kept_each_time_that_one_node_fails_right_after_it(gang):  # noqa: F811
    gang.launch("""
        step = int(Path("shard-0.pt").read_bytes()) + 1 if Path("shard-0.pt").exists() else 1
        write(f"shard-{rank}.pt", step)
        barrier(step)
        if rank and step > 1:
            wait_for("end")
        raise SystemExit(1)
    """)
    gang.server.until(gang.id, "FAILED")
    gang.server.cli("jobs", "retry", str(gang.id), check=True)
    gang.id = max(job["job_id"] for job in gang.server.api("GET", "/jobs")["jobs"])
    gang.server.until(gang.id, "FAILED")
    assert gang.kinds()[-1] == "mid-work" and set(gang.download().values()) == {b"00000002"}


def test_a_drain_while_one_node_writes_a_new_step_leaves_the_step_before_for_all(gang):  # noqa: F811
    gang.launch("""
        checkpoint(1)
        time.sleep(0.05)
        Path("step-2").mkdir()
        with open(f"step-2/shard-{rank}", "wb", buffering=0) as file:
            file.write(b"%08d" % 2)
            rank or file.close()
            barrier("writing")
            wait_for("end")
    """)
    gang.hear("writing-0"), gang.hear("writing-1")
    assert gang.recover("drain") == [whole(1)] * 2


def test_a_drain_before_one_node_begins_a_new_step_leaves_the_step_before_for_all(gang):  # noqa: F811
    gang.launch("""
        checkpoint(1)
        time.sleep(0.05)
        rank or write("step-2/shard-0", 2)
        barrier("writing")
        wait_for("end")
    """)
    gang.hear("writing-0"), gang.hear("writing-1")
    assert gang.recover("drain") == [whole(1)] * 2
