"""Mutation tests: each case breaks one rule in the product's source, and the simulation must detect it."""

import inspect
import textwrap

import pytest

from jobs.actions import cancel, submit
from jobs.outputs import carry, selection
from jobs.outputs.gangs.rounds import Rounds
from jobs.planner import suspicion
from jobs.planner.accounts import Account
from jobs.scheduler import attempts, dependencies, rollout
from jobs.scheduler.exclusions import maintenance
from pools.capacity import Room
from pools.models import Listening
from skyweb.agent.checkpoints.activity import Activity
from skyweb.agent.checkpoints.client import OutputClient
from skyweb.agent.connection.reconciler import Reconciler
from tests.simulation.checkpoints import CheckpointHistory
from tests.simulation.history import run_history
from tests.simulation.service import ServiceHistory

MAX_HISTORIES = 100

# Each case: a module or class, a function's name, text in that function, its replacement, and the expected error.
MUTATIONS = {
    "a GPU in use counts as free": (Room, "take", "times * share.gpu_fraction", "0", "was given twice"),
    "another user's jobs do not count": (Room, "others", "user != owner", "False", "two users"),
    "a cap is not counted": (Account, "take", "self.gpus +=", "self.gpus = 0 *", "exceed a cap"),
    "a repeated key is forgotten": (
        submit,
        "earlier_result",
        "not idempotency_key or",
        "True or",
        "one_submission|UNIQUE",
    ),
    "the server's outage counts as the worker's silence": (
        *(Listening, "silence_after", "max(last_seen, self.since)", "last_seen"),
        "ended for no cause",
    ),
    "an exclusive task does not wait": (attempts, "_wait_to_retry", "task.spec.recovery.exclusive", "False", "overlap"),
    "a gang does not wait for setup": (attempts, "_allocate", "nodes == 1", "True", "ran alone"),
    "a stale attempt is left running": (attempts, "_stop_nodes", "task.nodes", "()", "not everything ended"),
    "a returning worker's result is ignored": (attempts, "can_resume", "not task.attempt", "True", "yet reran"),
    "a cancel is not kept": (cancel, "request_cancel", "**request, ", "", "cancelled job"),
    "a cancel reaches an ended job": (
        *(cancel, "request_cancel", "jobs.filter(status__in=UNFINISHED, ", "Job.objects.filter("),
        "its final status",
    ),
    "a dependency is not awaited": (dependencies, "_admit", "if awaited :=", "if awaited := [] and", "started before"),
    "an exit overtakes its log": (
        Reconciler,
        "take_observations",
        "allocation in self._unshipped",
        "False",
        "not whole",
    ),
    "an assignment that is sent again starts again": (
        *(Reconciler, "apply_desired", "if wanted.id in self._entries"),
        "if wanted.id in self._entries.keys() - assignments",
        "started twice",
    ),
}
# These need histories in which the jobs write checkpoints.
CHECKPOINT_MUTATIONS = {
    "an attempt starts from an unfinished snapshot": (
        selection,
        "own_start",
        "_is_whole(one)",
        "True",
        "never a whole",
    ),
    "a file that is being written counts as whole": (
        *(Activity, "plan", "files: Files | None = look.files", "return Plan(SnapshotKind.MID_WORK, look.files)"),
        "never a whole",
    ),
    "a gang's last save ignores what was cut short": (
        *(Rounds, "last_parts", "if kind in kinds", "if False"),
        "never a whole",
    ),
    "a retry gets no snapshot": (carry, "_sources", "selection.own_start(own)", "None", "was saved"),
    "a last save is not published": (
        *(OutputClient, "publish", "self.request(", "save.is_last or self.request("),
        "is not saved",
    ),
}

# These need histories of a pool that is updated and drained.
SERVICE_MUTATIONS = {
    "an old version serves every job": (
        rollout,
        "serves",
        "min_version <= up_to",
        "True",
        "older than its launch",
    ),
    "a time limit may cross a drain": (maintenance, "_would_cross", "bool(limit)", "False", "crosses the drain"),
    "a worker is never paused": (suspicion, "max_starts", "peers.ids <= {worker_id}", "True", "keeps getting array"),
}
KINDS = {None: MUTATIONS, CheckpointHistory: CHECKPOINT_MUTATIONS, ServiceHistory: SERVICE_MUTATIONS}
CASES = {name: (kind, *case) for kind, cases in KINDS.items() for name, case in cases.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_broken_rule_is_caught(db, monkeypatch, name):
    kind, owner, function_name, old, new, expected_error = CASES[name]
    function = getattr(owner, function_name)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{function_name} has changed; break the same rule in its new form"
    mutant = {}
    exec(source.replace(old, new, 1), function.__globals__, mutant)
    monkeypatch.setattr(owner, function_name, mutant[function_name])
    with pytest.raises(AssertionError, match=rf"^seed \d+: .*({expected_error})"):
        for seed in range(MAX_HISTORIES):
            run_history(seed, kind)
