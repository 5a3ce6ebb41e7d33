"""Runs random histories with arrays of short jobs, so that the scheduler prefetches."""

import json
from collections import Counter

from jobs.actions.submit import Launch
from jobs.scheduler import prefetch
from skyweb.agent.connection.reconciler import Reconciler
from skyweb.protocol import Cause
from tests.simulation import history
from tests.simulation.test_histories import COUNT, FIRST

TASK = {
    "resources": {"cpus": 2, "accelerators": "L4:1"},
    "envs": {"STAGE": "0", "CPUS": "2", "GPU_SHARE": "1"},
    "run": "work",
}


def test_every_invariant_holds_with_lanes(db, monkeypatch):
    seen = Counter()

    def observe(reconciler, observation, log_size, real=Reconciler.observe):
        entry = reconciler._entries.get(observation.id)
        if entry and entry.lane not in (0, observation.id):
            seen[observation.cause] += 1
        real(reconciler, observation, log_size)

    def launch(self, real=history.History.launch):
        if not self.submissions:
            real(self)

    monkeypatch.setattr(Reconciler, "observe", observe)
    monkeypatch.setattr(prefetch, "MIN_ARRAY_SIZE", 2)
    monkeypatch.setattr(prefetch, "SHORT_JOB_SECONDS", 30)
    monkeypatch.setattr(prefetch, "PREFETCH_SECONDS", 10)
    monkeypatch.setattr(history, "random_launch", lambda *_: Launch(json.dumps(TASK), num_jobs=40))
    monkeypatch.setattr(history.History, "_set_preemption_and_caps", lambda self: None)
    monkeypatch.setattr(history.History, "launch", launch)
    for seed in range(FIRST, FIRST + max(COUNT // 10, 4)):
        history.run_history(seed)
    assert seen[Cause.EXITED] and seen[Cause.HANDED_BACK]
