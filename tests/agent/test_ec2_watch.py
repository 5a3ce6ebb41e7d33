import os
from types import SimpleNamespace

import pytest

from skyweb.agent import ec2_watch
from skyweb.agent.system.folder import Folder, Record
from skyweb.protocol import Cause, Keep, Observation, Phase


@pytest.mark.parametrize(("ran_for", "waits"), [(60, 1800), (7200, 7200)])
def test_a_machine_keeps_a_result_for_as_long_as_it_took_to_get(tmp_path, monkeypatch, ran_for, waits):
    slept = []
    monkeypatch.setattr(
        ec2_watch, "time", SimpleNamespace(sleep=lambda _: slept.append(60), monotonic=lambda: sum(slept))
    )
    (folder := Folder(tmp_path)).create()
    folder.claim(Record(Observation(1, Phase.ENDED, 100, 100 + ran_for, Cause.EXITED, exit_code=0), "", []))
    ec2_watch.watch(folder, 1800, "")
    assert sum(slept) == ec2_watch.JOIN_GRACE + waits


@pytest.mark.parametrize("output", ["1/output", "unsaved/job-1/output"])
@pytest.mark.parametrize(("keep", "waits"), [(None, 6 * 3600), (Keep(machine=3 * 3600), 3 * 3600)])
def test_a_machine_that_hears_no_server_stays_on_for_the_only_copy(tmp_path, monkeypatch, output, keep, waits):
    slept = []
    clock = SimpleNamespace(sleep=lambda _: slept.append(60), monotonic=lambda: sum(slept))
    clock.time = lambda: 100 + sum(slept)
    monkeypatch.setattr(ec2_watch, "time", clock)
    (folder := Folder(tmp_path)).create()
    if keep:
        folder.set_keep(keep)
    (kept := tmp_path / "jobs" / output).mkdir(parents=True)
    (kept / "model").write_text("weights")
    os.utime(kept.parent, (100, 100))
    if output == "1/output":
        folder.claim(Record(Observation(1, Phase.ENDED, 90, 100, Cause.EXITED, exit_code=0), "", []))
    ec2_watch.watch(folder, 1800, "")
    assert sum(slept) == waits
