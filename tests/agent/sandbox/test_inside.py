"""What a job notices of its sandbox, and what it is told when that makes it fail."""

import pytest

from tests.agent.conftest import serving

pytestmark = pytest.mark.slow


def hints(worker, run, **fields):
    return "\n".join(line for line in worker.run(run, **fields)[1].splitlines() if line.startswith("[skyweb: "))


def test_a_failure_that_the_sandbox_may_have_caused_gets_a_hint(worker):
    assert "hides /run/data/a.csv. " in hints(worker, "printf 'cannot open /run/data/a.csv.'; false")
    assert "add `sudo true`" in hints(worker, "echo 'E: are you root?'; false")
    assert "shutil.move" in hints(worker, "touch /tmp/a; ln /tmp/a $SKYWEB_OUTPUT")
    assert "another attempt" in hints(worker, f"cat {worker.jobs}/999/output/model")
    assert "shared path is at /nonexistent/sets" in hints(worker, "cat ~/sets/a", shared_paths=["~/sets:ro"])


def test_other_ends_get_no_hint(worker):
    assert not hints(worker, "cat /run/data/a.csv; true")
    assert not hints(worker, "cat /tmp/a ~/a /etc/a /opt/a http://host/run/a # sudo true")
    assert not hints(worker, "cat /run/data/a.csv", shared_paths=["/run"])
    assert not hints(worker, "echo $KEY; false", secrets={"KEY": "hidden /run/value"})


def test_a_job_under_landlock_is_told_of_what_only_that_sandbox_lacks(scratch):
    with serving(scratch) as worker:
        worker.start("--sandbox=landlock")
        assert "Use $TMPDIR" in hints(worker, "touch /tmp/skyweb-hint", shared_paths=[])
        assert "terminals" in hints(worker, "echo OSError: out of pty devices; false")
        assert not hints(worker, "cat $TMPDIR/a $(realpath .)/a $(realpath ~/.cache)/a", lineage="a")


def test_the_sandbox_has_a_name_of_its_own_in_ps_and_uv_is_told_to_copy(worker):
    _, log = worker.run("ps -o comm=,args= 1; pgrep python; echo $UV_LINK_MODE")
    assert log.split() == ["skyweb-sandbox", "skyweb-sandbox", "copy"]
