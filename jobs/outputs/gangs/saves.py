"""Answers a gang's nodes: runs its rounds, records its parts, and publishes their merges.

The locks are taken in this order: the gang's, the scope's, the database's. A merge holds only the first.
"""

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator, Sequence, Set

from django.conf import settings

from jobs.models import Allocation, Event, Task
from jobs.outputs import holds, logs, saving, status
from jobs.outputs.gangs import manifests, shards, state
from jobs.outputs.gangs.merge import FOLDER_PREFIX, Gang
from jobs.outputs.gangs.rounds import Node, Rounds
from jobs.outputs.gangs.state import State
from jobs.storage.chunks import Scope, named_lock
from skyweb.agent.checkpoints.activity import MAX_QUIET, SETTLED_JOB_WAIT
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused
from skyweb.protocol import Cause, OutputTerms, Phase, RoundAdvice, RoundPoll, Save, SnapshotKind
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import MissingChunk, SnapshotError

CONFLICT = "Several nodes wrote different files named"
MAX_CONFLICT_EVENTS = 5
OVERDUE = 10  # Seconds after a round's instant, from which a poll checks for nodes that will never vote.


def is_gang(node: Allocation) -> bool:
    return state.size_of(saving.task_of(node)) > 1


def terms(node: Allocation) -> OutputTerms:
    """Like `saving.terms`, with the node's own folder as the start: what it last sent, or else what it is given."""
    task, found = saving.task_of(node), saving.terms(node)
    found.rank = node.rank
    known = state.load(task) or state.initial(task)
    own = known.rounds.nodes[node.rank]
    if own.part and own.part.kind != SnapshotKind.UNFINISHED and known.roots:
        found.start, found.start_kind = own.part.digest, own.part.kind
        return found
    found.start, found.start_kind = own.start or known.base, known.base_kind
    if known.base and not known.roots:
        found.start, found.start_kind = "", None  # Every node has ended, and the base may have been swept.
    elif known.base and not own.start:
        with _scope(task).locked(), _refusing_bad_manifests():
            found.start = manifests.view_of(_scope(task), _gang(task), known.base, node.rank)
            if found.start != known.base:
                with _changing(task) as stored:
                    stored.rounds.nodes[node.rank].start = found.start
    return found


def poll(node: Allocation, said: RoundPoll) -> RoundAdvice:
    """A poll with no news costs one query, and no write."""
    task, interval = saving.task_of(node), settings.OUTPUT_INTERVAL
    if not is_gang(node):
        raise Refused("A task with one node saves without rounds.")
    stored = state.load(task)
    rounds = stored.rounds if stored else Rounds([Node() for _ in range(state.size_of(task))])
    if rounds.poll(node.rank, said, time.time(), interval):
        with _changing(task) as stored:
            (rounds := stored.rounds).poll(node.rank, said, time.time(), interval)
    if rounds.is_open and time.time() > rounds.instant + OVERDUE and _silent_ends(node, rounds):
        with _changing(task) as stored:
            _stand_in(node, stored)
    if rounds.is_complete:  # Either it is being published, or the process that got its last part has died.
        with contextlib.suppress(BlockingIOError), _merging(task, fcntl.LOCK_NB):
            _publish_round(node)
    return rounds.advice(node.rank, time.time(), interval)


def save(node: Allocation, part: Save) -> None:
    """Records a node's part. A last part has been published, with all that came before it, when this returns."""
    task = saving.task_of(node)
    with _scope(task).locked():
        if part.digest or not part.is_last:
            saving.checked(node, part.digest, part.kind)
        if part.whole:
            saving.checked(node, part.whole, part.kind)
        with _changing(task) as stored:
            stored.rounds.add_part(node.rank, part, time.time(), settings.OUTPUT_INTERVAL)
            if part.is_last:
                _stand_in(node, stored)
        holds.save_ended(task.job.lineage, node.id)
    if part.is_last or stored.rounds.is_complete:
        with _merging(task):
            _publish_round(node)
            if part.is_last:
                _publish_ends(node)


def _silent_ends(node: Allocation, rounds: Rounds) -> list[int]:
    """Returns the ranks that have succeeded with no last part, as before an upgrade or since a restored backup."""
    ended = Allocation.objects.filter(attempt=node.attempt_id, observed=Phase.ENDED, cause=Cause.EXITED, exit_code=0)
    return [rank for rank in ended.values_list("rank", flat=True) if not rounds.nodes[rank].last]


def _stand_in(node: Allocation, stored: State) -> None:
    """Lets the latest that is known of each such node count as its last part, so that the others do not wait for it."""
    for rank in _silent_ends(node, stored.rounds):
        part = stored.rounds.nodes[rank].part
        last = Save(part.digest if part else stored.before_upgrade, SnapshotKind.FINAL, True, has_succeeded=True)
        stored.rounds.add_part(rank, last, time.time(), settings.OUTPUT_INTERVAL)


def _publish_round(node: Allocation) -> None:
    task, interval = saving.task_of(node), settings.OUTPUT_INTERVAL
    if not (known := state.load(task)) or not (rounds := known.rounds).is_complete:
        return
    parts, kind = rounds.round_parts()

    def is_current(stored: State) -> bool:
        return stored.rounds.is_open and stored.rounds.number == rounds.number

    def note(stored: State) -> None:
        if is_current(stored):
            stored.rounds.published(kind, time.time(), interval)

    try:
        with _merged(node, known, parts) as result:
            # Nodes that only seem to keep in step must not stop the saves for good.
            is_patient = rounds.instant - rounds.trying_since < SETTLED_JOB_WAIT * interval
            is_checked = is_patient and kind in (SnapshotKind.SETTLED, SnapshotKind.MID_WORK)
            if is_checked and _whole_part(task, known, result.digest) != result.digest:
                kind = SnapshotKind.UNFINISHED
            _publish(node, known, result, kind, note)
    except saving.NotWanted:
        raise
    except Conflict:  # Chunks are missing, as after a restore. The nodes send them again.
        with _changing(task) as stored:
            if is_current(stored):
                stored.rounds.retry(time.time(), interval)
    except Refused as error:
        status.note_failure(task, str(error))
        with _changing(task) as stored:
            if is_current(stored):
                stored.rounds.fail()


def _publish_ends(node: Allocation) -> None:
    """Publishes what the nodes have ended with, even before all have, since the others may never be heard from."""
    task = saving.task_of(node)
    if not (known := state.load(task)):
        raise saving.NotWanted("The job's output has been deleted.")
    ends = [one.last for one in known.rounds.nodes if one.last]
    if len(ends) <= known.ends_merged:  # Another node's request has merged this node's part too.
        return
    (parts, kind), whole = known.rounds.last_parts(), ""
    has_ended = len(ends) == len(parts)

    def note(stored: State) -> None:
        stored.ends_merged = len(ends)

    if not any(parts):
        if has_ended:
            with _changing(task) as stored:
                note(stored)
        return
    with _merged(node, known, parts) as result:
        cut = [end for end in ends if end.kind == SnapshotKind.UNFINISHED]
        if has_ended and known.rounds.is_stopping and all(end.whole for end in cut):
            left_out = {name for end in cut for name in manifests.names_missing(_scope(task), end.digest, end.whole)}
            whole = _whole_part(task, known, result.digest, left_out, was_busy=kind != SnapshotKind.FINAL)
            kind = kind if whole == result.digest else SnapshotKind.UNFINISHED
        _publish(node, known, result, kind, note, whole, is_result=has_ended and not known.rounds.is_stopping)


def _whole_part(task: Task, known: State, digest: str, cut: Set[str] = frozenset(), was_busy: bool = False) -> str:
    """Returns the digest of as much of a merge as an attempt can start from, or "".

    If a node `was_busy` writing when it was stopped, shards that were written at different times may be of different
    steps. They replace only a snapshot that had the same risk.
    """
    store, before = _scope(task).store, []
    last = task.snapshots.exclude(kind=SnapshotKind.UNFINISHED).order_by("id").last()
    if earlier := last.digest if last else known.base:
        if not cut and logs.is_only_change(store, earlier, digest):
            return digest
        with contextlib.suppress(SnapshotError):  # A snapshot that the disk has lost must not stop all saves.
            before = manifest.read(store, earlier)
    is_strict = was_busy and last and last.kind != SnapshotKind.MID_WORK
    max_gap, merged = min(MAX_QUIET, settings.OUTPUT_INTERVAL / 2) if is_strict else None, manifest.read(store, digest)
    entries = shards.whole_entries(_gang(task), before, merged, cut, max_gap)
    return digest if entries is merged else manifest.write(entries, store.add) if entries else ""


@contextlib.contextmanager
def _merged(node: Allocation, known: State, parts: list[str]) -> Iterator[manifests.Result]:
    """Merges the parts, for a block that publishes the result."""
    task = saving.task_of(node)
    holds.sending(task.job.lineage, node.id)  # So that no sweep takes the merged manifest before it has a row.
    previous = manifests.Result(known.merged, known.merged_parts) if known.merged else None
    try:
        with _refusing_bad_manifests():
            yield manifests.merge_parts(_scope(task), _gang(task), known.base, parts, previous)
    except Conflict:
        with _changing(task) as stored:
            stored.merged = ""  # Its chunks may be the missing ones.
        raise


def _publish(
    node: Allocation,
    known: State,
    result: manifests.Result,
    kind: SnapshotKind,
    also: Callable[[State], None],
    whole: str = "",
    is_result: bool = False,
) -> None:
    task = saving.task_of(node)

    def record() -> None:
        with _changing(task) as stored:
            stored.merged, stored.merged_parts = result.digest, list(result.parts)
            also(stored)
        _announce(task, result.conflicts)

    if kind == SnapshotKind.UNFINISHED and not whole and result.digest == (known.merged or known.base):
        record()  # The task has this snapshot already.
        holds.save_ended(task.job.lineage, node.id)
    else:
        saving.publish(node, result.digest, kind, whole, record, replaces_unfinished=True, is_result=is_result)


def _announce(task: Task, moved: Sequence[str]) -> None:
    """Tells the owner once of each of the first few names that nodes disagree on. Results come before logs."""
    names = sorted({name.partition("/")[2] for name in moved}, key=lambda name: (manifest.has_log_name(name), name))
    told = Event.objects.filter(job=task.job_id, task=task, message__startswith=CONFLICT)
    for name in names[:MAX_CONFLICT_EVENTS]:
        if told.count() < MAX_CONFLICT_EVENTS:
            where = f"The lowest rank's has that name, and each other node's is in {FOLDER_PREFIX}RANK/."
            status.notice(task, f"{CONFLICT} {name[:500]} in $SKYWEB_OUTPUT. {where}")


@contextlib.contextmanager
def _changing(task: Task) -> Iterator[State]:
    with writing(wake=None):
        yield (stored := state.load(task) or state.initial(task))
        state.store(task, stored)


def _merging(task: Task, flags: int = 0) -> contextlib.AbstractContextManager[None]:
    """Makes a gang's merges take turns, so that an older one is never published after a newer one."""
    return named_lock(f"gang-{task.id % 256}", flags)


@contextlib.contextmanager
def _refusing_bad_manifests() -> Iterator[None]:
    try:
        yield
    except MissingChunk as error:
        raise Conflict(str(error)) from None
    except SnapshotError as error:
        raise Refused(str(error)) from None


def _scope(task: Task) -> Scope:
    return Scope.of_outputs(task.job.lineage)


def _gang(task: Task) -> Gang:
    return Gang(task.stage, state.size_of(task))
