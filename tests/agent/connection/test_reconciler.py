import random

import pytest

from skyweb import protocol
from skyweb.agent.connection.reconciler import Reconciler
from skyweb.protocol import Assignment, Cause, Desired, Observation, Phase, Report, Want, Wanted


class Runner:
    def __init__(self):
        self.calls, self.logs = [], {}

    def start(self, assignment, want, hosts):
        self.calls.append(("start", assignment.id, want))

    def update_want(self, allocation, want, hosts):
        self.calls.append(("update_want", allocation, want))

    def forget(self, allocation):
        self.calls.append(("forget", allocation))

    def read_log(self, allocation, offset, size):
        return self.logs.get(allocation, b"")[offset : offset + size]


@pytest.fixture
def runner():
    return Runner()


@pytest.fixture
def reconciler(runner):
    return Reconciler(runner)


def desired(revision, *wanted):
    return Desired(revision, list(wanted), [Assignment(each.id) for each in wanted if not each.seen])


def ended(allocation, **fields):
    return Observation(allocation, Phase.ENDED, cause=Cause.EXITED, **{"exit_code": 0} | fields)


def test_a_repeated_assignment_starts_once(reconciler, runner):
    reconciler.apply_desired(desired(1, Wanted(1, Want.RUN)))
    reconciler.apply_desired(desired(2, Wanted(1, Want.RUN)))
    reconciler.reset_connection()
    reconciler.apply_desired(desired(1, Wanted(1, Want.RUN)))
    assert runner.calls == [("start", 1, Want.RUN)]


def test_a_stale_revision_is_ignored(reconciler, runner):
    reconciler.apply_desired(desired(2, Wanted(1, Want.RUN)))
    reconciler.apply_desired(desired(2))
    reconciler.apply_desired(desired(1, Wanted(2, Want.RUN)))
    assert runner.calls == [("start", 1, Want.RUN)]


def test_a_stop_is_never_taken_back(reconciler, runner):
    for revision, want in enumerate([Want.SETUP, Want.STOP, Want.RUN]):
        reconciler.apply_desired(desired(revision, Wanted(1, want)))
    assert runner.calls == [("start", 1, Want.SETUP), ("update_want", 1, Want.STOP)]


@pytest.mark.parametrize(
    ("wanted", "cause"), [(Wanted(1, Want.STOP), Cause.STOPPED), (Wanted(1, Want.RUN, Phase.SETUP), Cause.VANISHED)]
)
def test_an_unknown_allocation_that_is_cancelled_or_under_way_ends_without_starting(reconciler, runner, wanted, cause):
    reconciler.apply_desired(Desired(1, [wanted], [Assignment(1)]))
    assert [(seen.phase, seen.cause) for seen in reconciler.take_observations()] == [(Phase.ENDED, cause)]
    assert runner.calls == []


def test_an_unlisted_allocation_is_stopped_and_forgotten_only_once_it_has_ended(reconciler, runner):
    reconciler.observe(Observation(1, Phase.RUNNING), 5)
    reconciler.apply_desired(desired(1))
    reconciler.apply_desired(desired(2))
    assert runner.calls == [("update_want", 1, Want.STOP)]
    reconciler.observe(ended(1), 9)
    assert runner.calls[1:] == [("forget", 1)]
    assert (reconciler.take_chunk(), reconciler.take_observations()) == (None, [])


def test_a_result_is_kept_and_repeated_until_the_server_drops_it(reconciler, runner):
    reconciler.observe(ended(1), 0)
    for _ in range(2):
        reconciler.reset_connection()
        assert reconciler.take_observations() == []
        reconciler.apply_desired(desired(1, Wanted(1, Want.RUN, Phase.RUNNING)))
        assert reconciler.take_observations() == [ended(1)]
        assert reconciler.take_observations() == []
    assert runner.calls == []
    reconciler.apply_desired(desired(2))
    assert runner.calls == [("forget", 1)]


def test_logs_share_the_window_and_results_wait_for_them(reconciler, runner):
    runner.logs = {1: bytes(2 * protocol.LOG_WINDOW), 2: b"short"}
    reconciler.apply_desired(desired(1, Wanted(1, Want.RUN), Wanted(2, Want.RUN)))
    for allocation, log in runner.logs.items():
        reconciler.observe(ended(allocation), len(log))
    assert sum(len(chunk[2]) for chunk in iter(reconciler.take_chunk, None)) <= protocol.LOG_WINDOW
    assert [seen.phase for seen in reconciler.take_observations()] == [Phase.RUNNING, Phase.ENDED]


def test_a_deleted_log_does_not_hold_back_the_result(reconciler):
    reconciler.apply_desired(desired(1, Wanted(1, Want.RUN)))
    reconciler.observe(ended(1), 100)
    assert (reconciler.take_chunk(), reconciler.take_observations()) == (None, [ended(1)])


def test_many_results_are_split_into_reports_that_fit(reconciler):
    reconciler.apply_desired(desired(1, *(Wanted(number, Want.RUN) for number in range(1000))))
    for number in range(1000):
        reconciler.observe(ended(number, detail="\N{FIRE}" * 250), 0)
    batches = list(iter(reconciler.take_observations, []))
    assert sum(map(len, batches)) == 1000
    assert max(len(protocol.encode(Report(0, batch))) for batch in batches) < protocol.MAX_MESSAGE


@pytest.mark.parametrize("seed", range(20))
def test_a_log_is_whole_before_the_result_however_often_the_link_breaks(reconciler, runner, seed):
    chance = random.Random(seed)
    log = runner.logs[1] = chance.randbytes(3_000_000)
    stored, written, revision, observations = bytearray(), 0, 0, []
    while ended(1) not in observations:
        if not revision or chance.random() < 0.2:
            reconciler.take_chunk(), reconciler.take_observations()  # Sent, and lost.
            reconciler.reset_connection()
            reconciler.apply_desired(desired(revision := 1, Wanted(1, Want.RUN, log_size=len(stored))))
        written = min(len(log), written + chance.randrange(500_000))
        reconciler.observe(ended(1) if written == len(log) else Observation(1, Phase.RUNNING), written)
        if chunk := reconciler.take_chunk():
            assert chunk[1] == len(stored)
            stored += chunk[2]
            reconciler.confirm_log_bytes(len(chunk[2]))
        observations = reconciler.take_observations()
    assert stored == log


def lane_of_three(revision, second=Want.RUN):
    return desired(revision, Wanted(1, Want.RUN), Wanted(2, second, lane=1), Wanted(3, Want.RUN, lane=1))


def started(runner):
    return [call[1] for call in runner.calls if call[0] == "start"]


def test_a_lane_runs_one_at_a_time_without_the_server(reconciler, runner):
    reconciler.apply_desired(lane_of_three(1))
    for allocation in (1, 2, 3):
        assert started(runner) == [1, 2, 3][:allocation]
        reconciler.observe(ended(allocation), 0)
    assert not reconciler.has_waiting


def test_one_that_is_stopped_in_its_lane_never_starts_and_lets_none_past_the_head(reconciler, runner):
    reconciler.apply_desired(lane_of_three(1))
    reconciler.apply_desired(lane_of_three(2, second=Want.STOP))
    assert [(one.id, one.cause) for one in reconciler.take_observations()] == [(2, Cause.HANDED_BACK)]
    assert started(runner) == [1]
    reconciler.observe(ended(1), 0)
    assert started(runner) == [1, 3]


def test_a_lane_waits_for_what_an_earlier_agent_started_in_it(reconciler, runner):
    reconciler.observe(Observation(3, Phase.RUNNING), 0)
    reconciler.apply_desired(desired(1, Wanted(2, Want.RUN, lane=1), Wanted(3, Want.RUN, Phase.RUNNING, lane=1)))
    assert started(runner) == []
    reconciler.observe(ended(3), 0)
    assert started(runner) == [2]


def test_a_failure_hands_back_its_lane_and_what_joins_it_before_the_server_knows(reconciler, runner):
    reconciler.apply_desired(desired(1, Wanted(1, Want.RUN), Wanted(2, Want.RUN, lane=1)))
    reconciler.observe(ended(1, exit_code=1), 0)
    reconciler.apply_desired(lane_of_three(2))
    assert [one.cause for one in reconciler.take_observations()] == [Cause.EXITED, *[Cause.HANDED_BACK] * 2]
    assert started(runner) == [1]


def test_those_whose_turn_does_not_come_are_handed_back(reconciler, runner):
    reconciler.apply_desired(lane_of_three(1))
    reconciler.hand_back_overdue()
    assert reconciler.take_observations() == []
    reconciler.hand_back_overdue()
    assert [(one.id, one.cause) for one in reconciler.take_observations()] == [
        (key, Cause.HANDED_BACK) for key in (2, 3)
    ]
    reconciler.observe(ended(1), 0)
    assert started(runner) == [1]
