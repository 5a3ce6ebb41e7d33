"""The state machine of a gang's rounds."""

import copy
import random

import pytest

from jobs.outputs.gangs.rounds import CALL_WAIT, MAX_USUAL_WAIT, MIN_USUAL_WAIT, Node, Rounds
from skyweb.protocol import RoundPoll, Save, SnapshotKind, Vote

INTERVAL = 60


class Gang:
    def __init__(self, nodes=2):
        self.rounds, self.now = Rounds([Node() for _ in range(nodes)]), 1000.0
        self.saves = 0

    def poll(self, rank, vote=None, is_calling=False, **fields):
        call = f"call {self.saves}" * is_calling
        said = RoundPoll(call=call, number=self.rounds.number, vote=vote, **fields)
        self.rounds.poll(rank, said, self.now, INTERVAL)
        return self.rounds.advice(rank, self.now, INTERVAL)

    def send(self, rank, kind="settled", **fields):
        part = Save(f"{rank}", SnapshotKind(kind), **{"round": self.rounds.number} | fields)
        self.rounds.add_part(rank, part, self.now, INTERVAL)

    def save(self, *kinds):
        """Runs the open round to its end, and returns the snapshot's kind."""
        for rank, kind in enumerate(kinds):
            self.poll(rank, Vote.CAPTURED, is_calling=kind == "requested")
        for rank, kind in enumerate(kinds):
            self.send(rank, kind)
        assert self.rounds.is_complete
        kind = self.rounds.round_parts()[1]
        self.rounds.published(kind, self.now, INTERVAL)
        self.saves += 1
        return kind


def test_a_round_opens_only_for_changes_and_early_enough_for_every_node_to_hear_of_it():
    gang = Gang(64)
    idle = gang.poll(0)
    assert (idle.number, idle.pace) == (0, 30)
    assert gang.poll(1, has_changes=True).instant_in > idle.pace


@pytest.mark.parametrize(
    ("kinds", "result"),
    [("settled settled", "settled"), ("settled mid-work", "mid-work"), ("unfinished settled", "unfinished")],
)
def test_a_snapshot_has_the_weakest_kind_of_its_parts(kinds, result):
    gang = Gang()
    gang.poll(0, has_changes=True)
    assert gang.save(*kinds.split()) == result
    assert gang.rounds.is_open == (result == "unfinished")


def test_after_a_node_declines_the_next_round_waits_for_the_slowest_and_counts_the_wait():
    gang = Gang()
    gang.now += gang.poll(0, has_changes=True).instant_in
    assert gang.poll(0, Vote.DECLINED).number == 1
    again = gang.poll(1, Vote.CAPTURED, ready_in=20)
    assert (again.number, again.vote, again.is_sending) == (2, None, False)
    assert again.instant_in > 20 and again.waited == again.instant_in


def test_a_node_that_ends_stands_in_later_rounds_but_not_in_one_from_before_its_end():
    gang = Gang()
    gang.poll(0, has_changes=True)
    gang.poll(0, Vote.CAPTURED)
    gang.poll(1, Vote.CAPTURED)
    gang.send(1, "final", is_last=True, has_succeeded=True)
    assert (gang.rounds.number, gang.rounds.is_sending) == (2, False)
    assert gang.save("settled") == "settled" and not gang.poll(0).number


def test_no_round_opens_after_a_node_has_failed():
    gang = Gang()
    gang.poll(0, is_calling=True)
    gang.send(1, "final", is_last=True)
    advice = gang.poll(0, has_changes=True, is_calling=True)
    assert advice.is_stopping and not advice.number


@pytest.mark.parametrize(
    ("kinds", "result"),
    [
        ("final final", "final"),
        ("final mid-work", "mid-work"),
        ("final unfinished", "unfinished"),
        ("final", "unfinished"),
    ],
)
def test_the_kind_of_what_the_nodes_end_with(kinds, result):
    gang = Gang()
    for rank, kind in enumerate(kinds.split()):
        gang.send(rank, kind, is_last=True)
    assert gang.rounds.last_parts()[1] == result


def test_a_call_discards_earlier_captures_and_the_first_gives_the_others_time_to_join():
    gang = Gang()
    gang.poll(1, has_changes=True)
    gang.poll(1, Vote.CAPTURED)
    assert gang.poll(0, is_calling=True).instant_in >= CALL_WAIT
    other = gang.poll(1)
    assert other.is_call and not other.expects_call and not other.vote
    assert gang.save("requested", "settled") == "requested"
    assert gang.poll(0, is_calling=True).instant_in < CALL_WAIT


@pytest.mark.parametrize(("worked", "wait"), [(0, MIN_USUAL_WAIT), (40, 40), (3600, MAX_USUAL_WAIT)])
def test_a_node_that_usually_calls_is_waited_for_as_long_as_the_gang_has_worked_but_only_once_in_vain(worked, wait):
    gang = Gang()
    gang.poll(0, is_calling=True)
    gang.save("requested", "requested")
    gang.now += worked
    gang.poll(0, is_calling=True)
    gang.now += wait - 1
    assert gang.poll(1).expects_call
    gang.now += 2
    assert not gang.poll(1).expects_call
    gang.save("requested", "settled")
    gang.poll(0, is_calling=True)
    assert not gang.poll(1).expects_call


def test_a_node_that_joins_a_call_too_late_does_not_make_the_others_wait_for_their_next():
    gang = Gang()
    gang.poll(0, is_calling=True)
    gang.save("requested", "settled")
    gang.poll(1, is_calling=True)
    assert not gang.poll(0).expects_call
    gang.save("settled", "requested")
    gang.poll(0, is_calling=True)
    assert gang.poll(1).expects_call


def test_a_call_that_was_answered_while_its_agent_was_down_opens_no_other_round():
    gang = Gang()
    gang.poll(0, is_calling=True)
    gang.save("requested", "requested")
    gang.saves = 0
    advice = gang.poll(1, is_calling=True)
    assert (advice.answered, advice.has_failed, advice.number) == ("call 0", False, 0)


def test_a_clock_that_is_set_back_does_not_hold_up_a_round():
    gang = Gang()
    gang.poll(0, has_changes=True)
    gang.now -= 3600
    assert 0 < gang.poll(1).instant_in < 5


@pytest.mark.parametrize("seed", range(10))
def test_whatever_arrives_in_whatever_order_a_round_merges_only_its_own_parts_and_can_finish(seed):
    rng, gang, completed = random.Random(seed), Gang(3), 0
    rounds = gang.rounds
    for _ in range(1500):
        rank, number = rng.randrange(3), rounds.number - (rng.random() < 0.1)
        gang.now += rng.random()
        if rng.random() < 0.4:
            rounds.add_part(rank, Save(f"{number}", SnapshotKind.SETTLED, round=number), gang.now, INTERVAL)
        else:
            vote = rng.choices([None, *Vote], [3, 20, 1, 0.2, 1])[0]
            said, before = (
                RoundPoll(rng.random() < 0.5, f"{completed}" * (rng.random() < 0.02), number, vote),
                copy.deepcopy(rounds),
            )
            assert rounds.poll(rank, said, gang.now, INTERVAL) == (rounds != before)
        if rounds.is_complete:
            assert rounds.round_parts()[0] == [f"{rounds.number}"] * 3
            rounds.published(SnapshotKind.SETTLED, gang.now, INTERVAL)
            completed += 1
    assert completed > 10
