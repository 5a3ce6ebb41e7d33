from types import SimpleNamespace

import pytest

from skyweb.agent import ec2_watch
from skyweb.agent.system.folder import Folder, Record
from skyweb.protocol import Cause, Observation, Phase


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
