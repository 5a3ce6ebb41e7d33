"""When an agent tries again to save an output that it has kept."""

import asyncio
from types import SimpleNamespace

import pytest

from skyweb.agent.checkpoints import unsaved
from skyweb.agent.checkpoints.client import Refusal


@pytest.mark.parametrize(("status", "tries"), [(413, 1), (0, 2)])
def test_a_long_transfer_that_was_too_large_is_not_sent_again_at_once(tmp_path, monkeypatch, status, tries):
    clock, began = [0], []

    def save_for_an_hour(*arguments):
        began.append(clock[0])
        clock[0] += 3600
        raise Refusal("it is too large", status)

    saver = SimpleNamespace(save_last=save_for_an_hour, progress=SimpleNamespace(fail=str))
    monkeypatch.setattr(unsaved, "Saver", lambda *arguments: saver)
    monkeypatch.setattr(unsaved, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    (tmp_path / "unsaved/job-1/output").mkdir(parents=True)
    outputs = unsaved.UnsavedOutputs(SimpleNamespace(folder=str(tmp_path), jobs=str(tmp_path)), None)
    outputs.load()
    for _ in range(2):
        asyncio.run(outputs._save_due())
    assert len(began) == tries
    outputs.reset_connection()
    asyncio.run(outputs._save_due())
    assert len(began) == tries + 1
