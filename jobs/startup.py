"""Works out where each node's time went before `run`, from the scheduler's times and its agent's report."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db.models import Min
from typing_extensions import TypedDict

from jobs.models import Allocation, Attempt, Job, Task


class StartupOut(TypedDict):
    """Seconds before `run`. The worker's parts are null until `setup` ends, and for a job with nothing to prepare."""

    queue: float | None  # Includes holds, dependencies and retry delays. None if the attempt before is not listed.
    machine: float  # While the worker's machine was made, and ran its pool's setup.
    download: float | None
    files: float | None
    container: float | None
    setup: float | None
    saving: float | None
    other_nodes: float
    environments: str | None


def of_nodes(job: Job, tasks: Sequence[Task], nodes: Sequence[Allocation], now: datetime) -> dict[int, StartupOut]:
    """Returns the times by allocation id. `nodes` are whole attempts, with `attempt` and `worker` loaded."""
    by_attempt: defaultdict[Attempt, list[Allocation]] = defaultdict(list)
    for node in nodes:
        if node.attempt:
            by_attempt[node.attempt].append(node)
    # By (task id, attempt number): when the task began to wait for that attempt.
    waits_since = {(attempt.task_id, attempt.number + 1): attempt.ended_at for attempt in by_attempt}
    for task, earlier in zip(tasks, [None, *tasks], strict=False):
        is_first = not earlier or job.submission.spec.kind == "group"
        waits_since[task.id, 1] = earlier.ended_at if earlier and not is_first else job.submitted_at
    prepared_at = _pool_setup_ends(nodes)
    return {
        node.id: _of_node(node, waits_since.get((attempt.task_id, attempt.number)), prepared_at, gang, now)
        for attempt, gang in by_attempt.items()
        for node in gang
    }


def _of_node(
    node: Allocation, since: datetime | None, prepared_at: dict[int, datetime], gang: list[Allocation], now: datetime
) -> StartupOut:
    assert node.attempt and node.worker
    worker, reported, placed_at = node.worker, node.startup, node.attempt.created_at
    if node.started_at:
        began_at = node.started_at - timedelta(seconds=reported.get("download", 0) + reported.get("files", 0))
        # A prefetched job goes on waiting on its worker. An attempt that a restore adopted was created after its start.
        placed_at = began_at if node.lane or placed_at > node.started_at else placed_at
    machine = 0.0
    if since and worker.infra and (ready_at := prepared_at.get(worker.id) or worker.joined_at):
        machine = _seconds(max(since, worker.created_at), min(placed_at, ready_at))
    other_nodes = 0.0
    if node.ready_at and len(gang) > 1:
        other_nodes = _seconds(node.ready_at, max(other.ready_at or node.ended_at or now for other in gang))
    return {
        "queue": round(_seconds(since, placed_at) - machine, 3) if since else None,
        "machine": machine,
        "download": reported.get("download"),
        "files": reported.get("files"),
        "container": reported.get("container"),
        "setup": reported.get("setup"),
        "saving": reported.get("saving"),
        "other_nodes": other_nodes,
        "environments": reported.get("environments") or None,
    }


def _pool_setup_ends(nodes: Sequence[Allocation]) -> dict[int, datetime]:
    """Returns when each provisioned worker first finished its pool's setup, by worker id."""
    if not (worker_ids := {node.worker_id for node in nodes if node.worker and node.worker.infra}):
        return {}
    setups = Allocation.objects.filter(purpose=Allocation.Purpose.POOL_SETUP, worker__in=worker_ids)
    return dict(setups.values_list("worker").annotate(first=Min("ready_at")))


def _seconds(start: datetime, end: datetime) -> float:
    return round(max(0, (end - start).total_seconds()), 3)
