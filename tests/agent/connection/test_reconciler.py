import random

import pytest

from skyweb import protocol
from skyweb.agent.connection.reconciler import Ledger
from skyweb.protocol import Assignment, Cause, Desired, Observation, Phase, Report, Want, Wanted


class Runner:
    def __init__(self):
        self.calls, self.logs = [], {}

    def start(self, assignment, want, hosts):
        self.calls.append(("start", assignment.id, want))

    def steer(self, allocation, want, hosts):
        self.calls.append(("steer", allocation, want))

    def forget(self, allocation):
        self.calls.append(("forget", allocation))

    def read_log(self, allocation, offset, size):
        return self.logs.get(allocation, b"")[offset : offset + size]


@pytest.fixture
def runner():
    return Runner()


@pytest.fixture
def ledger(runner):
    return Ledger(runner)


def desired(revision, *wanted):
    return Desired(revision, list(wanted), [Assignment(each.id) for each in wanted if not each.seen])


def ended(allocation, **fields):
    return Observation(allocation, Phase.ENDED, cause=Cause.EXITED, **fields)


def test_a_repeated_assignment_starts_once(ledger, runner):
    ledger.desire(desired(1, Wanted(1, Want.RUN)))
    ledger.desire(desired(2, Wanted(1, Want.RUN)))
    ledger.connected()
    ledger.desire(desired(1, Wanted(1, Want.RUN)))
    assert runner.calls == [("start", 1, Want.RUN)]


def test_a_stale_revision_is_ignored(ledger, runner):
    ledger.desire(desired(2, Wanted(1, Want.RUN)))
    ledger.desire(desired(2))
    ledger.desire(desired(1, Wanted(2, Want.RUN)))
    assert runner.calls == [("start", 1, Want.RUN)]


def test_a_stop_is_never_taken_back(ledger, runner):
    for revision, want in enumerate([Want.SETUP, Want.STOP, Want.RUN]):
        ledger.desire(desired(revision, Wanted(1, want)))
    assert runner.calls == [("start", 1, Want.SETUP), ("steer", 1, Want.STOP)]


@pytest.mark.parametrize(
    ("wanted", "cause"), [(Wanted(1, Want.STOP), Cause.STOPPED), (Wanted(1, Want.RUN, Phase.SETUP), Cause.VANISHED)]
)
def test_an_unknown_allocation_that_is_cancelled_or_under_way_ends_without_starting(ledger, runner, wanted, cause):
    ledger.desire(Desired(1, [wanted], [Assignment(1)]))
    assert [(seen.phase, seen.cause) for seen in ledger.take_observations()] == [(Phase.ENDED, cause)]
    assert runner.calls == []


def test_an_unlisted_allocation_is_stopped_and_forgotten_only_once_it_has_ended(ledger, runner):
    ledger.observe(Observation(1, Phase.RUNNING), 5)
    ledger.desire(desired(1))
    ledger.desire(desired(2))
    assert runner.calls == [("steer", 1, Want.STOP)]
    ledger.observe(ended(1), 9)
    assert runner.calls[1:] == [("forget", 1)]
    assert (ledger.take_chunk(), ledger.take_observations()) == (None, [])


def test_a_result_is_kept_and_repeated_until_the_server_drops_it(ledger, runner):
    ledger.observe(ended(1), 0)
    for _ in range(2):
        ledger.connected()
        assert ledger.take_observations() == []
        ledger.desire(desired(1, Wanted(1, Want.RUN, Phase.RUNNING)))
        assert ledger.take_observations() == [ended(1)]
        assert ledger.take_observations() == []
    assert runner.calls == []
    ledger.desire(desired(2))
    assert runner.calls == [("forget", 1)]


def test_logs_share_the_window_and_results_wait_for_them(ledger, runner):
    runner.logs = {1: bytes(2 * protocol.LOG_WINDOW), 2: b"short"}
    ledger.desire(desired(1, Wanted(1, Want.RUN), Wanted(2, Want.RUN)))
    for allocation, log in runner.logs.items():
        ledger.observe(ended(allocation), len(log))
    assert sum(len(chunk[2]) for chunk in iter(ledger.take_chunk, None)) <= protocol.LOG_WINDOW
    assert [seen.phase for seen in ledger.take_observations()] == [Phase.RUNNING, Phase.ENDED]


def test_a_deleted_log_does_not_hold_back_the_result(ledger):
    ledger.desire(desired(1, Wanted(1, Want.RUN)))
    ledger.observe(ended(1), 100)
    assert (ledger.take_chunk(), ledger.take_observations()) == (None, [ended(1)])


def test_many_results_are_split_into_reports_that_fit(ledger):
    ledger.desire(desired(1, *(Wanted(number, Want.RUN) for number in range(1000))))
    for number in range(1000):
        ledger.observe(ended(number, detail="\N{FIRE}" * 250), 0)
    batches = list(iter(ledger.take_observations, []))
    assert sum(map(len, batches)) == 1000
    assert max(len(protocol.encode(Report(0, batch))) for batch in batches) < protocol.MAX_MESSAGE


@pytest.mark.parametrize("seed", range(20))
def test_a_log_is_whole_before_the_result_however_often_the_link_breaks(ledger, runner, seed):
    chance = random.Random(seed)
    log = runner.logs[1] = chance.randbytes(3_000_000)
    stored, written, revision, observations = bytearray(), 0, 0, []
    while ended(1) not in observations:
        if not revision or chance.random() < 0.2:
            ledger.take_chunk(), ledger.take_observations()  # Sent, and lost.
            ledger.connected()
            ledger.desire(desired(revision := 1, Wanted(1, Want.RUN, log_size=len(stored))))
        written = min(len(log), written + chance.randrange(500_000))
        ledger.observe(ended(1) if written == len(log) else Observation(1, Phase.RUNNING), written)
        if chunk := ledger.take_chunk():
            assert chunk[1] == len(stored)
            stored += chunk[2]
            ledger.stored(len(chunk[2]))
        observations = ledger.take_observations()
    assert stored == log


def lane_of_three(revision, second=Want.RUN):
    return desired(revision, Wanted(1, Want.RUN), Wanted(2, second, lane=1), Wanted(3, Want.RUN, lane=1))


def started(runner):
    return [call[1] for call in runner.calls if call[0] == "start"]


def test_a_lane_runs_one_at_a_time_without_the_server(ledger, runner):
    ledger.desire(lane_of_three(1))
    for allocation in (1, 2, 3):
        assert started(runner) == [1, 2, 3][:allocation]
        ledger.observe(ended(allocation), 0)
    assert not ledger.holds_any


def test_one_that_is_stopped_in_its_lane_never_starts_and_lets_none_past_the_head(ledger, runner):
    ledger.desire(lane_of_three(1))
    ledger.desire(lane_of_three(2, second=Want.STOP))
    assert [(one.id, one.cause) for one in ledger.take_observations()] == [(2, Cause.HANDED_BACK)]
    assert started(runner) == [1]
    ledger.observe(ended(1), 0)
    assert started(runner) == [1, 3]


def test_a_lane_waits_for_what_an_earlier_agent_started_in_it(ledger, runner):
    ledger.observe(Observation(3, Phase.RUNNING), 0)
    ledger.desire(desired(1, Wanted(2, Want.RUN, lane=1), Wanted(3, Want.RUN, Phase.RUNNING, lane=1)))
    assert started(runner) == []
    ledger.observe(ended(3), 0)
    assert started(runner) == [2]


def test_those_whose_turn_does_not_come_are_handed_back(ledger, runner):
    ledger.desire(lane_of_three(1))
    ledger.hand_back_overdue()
    assert ledger.take_observations() == []
    ledger.hand_back_overdue()
    assert [(one.id, one.cause) for one in ledger.take_observations()] == [(key, Cause.HANDED_BACK) for key in (2, 3)]
    ledger.observe(ended(1), 0)
    assert started(runner) == [1]
