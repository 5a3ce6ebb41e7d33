"""What the server remembers of a gang's saves, in the task's GangSave row."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from django.db.models import F

from jobs.models import GangSave, Task
from jobs.outputs import selection
from jobs.outputs.gangs.rounds import Node, Rounds
from skyweb.protocol import SnapshotKind, build


@dataclass
class State:
    rounds: Rounds
    base: str = ""  # The snapshot that the attempt started from.
    base_kind: SnapshotKind | None = None
    before_upgrade: str = ""  # What the attempt had saved under a server without rounds.
    merged: str = ""  # The latest merge, which the next one updates.
    merged_parts: list[str] = field(default_factory=list)
    ends_merged: int = 0  # How many nodes had ended at the latest merge of their last saves.

    @property
    def roots(self) -> set[str]:
        """The manifests that a later merge may need."""
        nodes = self.rounds.nodes
        if self.ends_merged == len(nodes):
            return set()
        saves = [save for node in nodes for save in (node.part, node.last) if save]
        parts = [digest for save in saves for digest in (save.digest, save.whole)]
        return {self.base, self.before_upgrade, *(node.start for node in nodes), *parts} - {""}

    def as_json(self) -> Any:
        return json.loads(json.dumps(self, default=vars))


def size_of(task: Task) -> int:
    return task.job.submission.spec.tasks[task.stage].num_nodes


def load(task: Task) -> State | None:
    """Returns the state of the task's latest attempt, or None if nothing has been stored for it."""
    found = GangSave.objects.filter(task=task, attempt=task.attempt_count).values_list("state", flat=True).first()
    return build(State, found) if found else None


def initial(task: Task) -> State:
    """Returns the state before the attempt's first save. Store it before publishing, which changes the start."""
    state = State(Rounds([Node() for _ in range(size_of(task))]))
    start = selection.start_of(task)
    # If the attempt has a snapshot but no state, it began before an upgrade. Its base is unknown, and no node has
    # the files that the others wrote since. With an empty base, the merge keeps every node's files.
    if start and (start.task_id != task.id or start.attempt != task.attempt_count or start.carried_from):
        state.base, state.base_kind = start.start_digest, SnapshotKind(start.kind)
    elif start:
        state.before_upgrade = start.digest
    return state


def store(task: Task, state: State) -> None:
    """Call it in the transaction in which `state` was loaded."""
    fields = {"lineage": task.job.lineage, "attempt": task.attempt_count, "state": state.as_json()}
    if not GangSave.objects.filter(task=task, attempt__lte=task.attempt_count).update(**fields):
        GangSave.objects.get_or_create(task=task, defaults=fields)


def roots(lineage: int) -> set[str]:
    """Returns the manifests that the lineage's gangs need, although no snapshot names them."""
    return {digest for _, digests in all_roots(lineage=lineage) for digest in digests}


def all_roots(**filters: int) -> Iterator[tuple[int, set[str]]]:
    """Yields each gang's lineage, with its share of `roots`."""
    rows = GangSave.objects.filter(attempt=F("task__attempt_count"), **filters).values_list("lineage", "state")
    return ((lineage, build(State, found).roots) for lineage, found in rows)
