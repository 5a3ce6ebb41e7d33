"""Dry runs: where a job would run and at what price, without creating anything."""

from dataclasses import dataclass
from datetime import date

from jobs.actions.submit import check_routed
from jobs.models import Submission
from jobs.replies import requested_resources
from jobs.routing import router
from jobs.storage.buckets import check_uses
from pools.infra.offers import Choice
from users.access import Caller

MAX_CHOICES = 8


@dataclass(frozen=True)
class MachineOut:
    infra: str
    place: str
    instance_type: str
    size: str
    spot: bool
    hourly_cost: float | None  # US dollars per hour, for one node.
    priced_on: date | None


@dataclass(frozen=True)
class TaskPreview:
    task: str
    asks_for: str
    num_nodes: int
    pool: str | None  # None if the task would run in a job pool.
    # Only for a job pool: the machine that would be tried first, then some that would be tried if it is unavailable.
    machines: list[MachineOut]
    hourly_cost: float | None  # US dollars per hour for all the nodes together, on the first of `machines`.


@dataclass(frozen=True)
class Preview:
    tasks: list[TaskPreview]
    num_jobs: int
    workspace: str
    warnings: list[str]


def preview(caller: Caller, submission: Submission) -> Preview:
    """Previews an unsaved submission, as `draft()` returns it. Raises the errors that a launch would raise."""
    routes, tasks = router.route(caller, submission), []
    check_routed(caller, submission, [(route.request, route.pool) for route in routes])
    check_uses(submission)
    for stage, (task, route) in enumerate(zip(submission.spec.tasks, routes, strict=True)):
        machines = [machine_out(choice) for choice in route.choices[:MAX_CHOICES]]
        price = machines[0].hourly_cost if machines else None
        total = price and round(price * task.num_nodes, 6)
        pool = route.pool.name if route.pool else None
        tasks.append(
            TaskPreview(task.name, requested_resources(submission, stage), task.num_nodes, pool, machines, total)
        )
    return Preview(tasks, submission.num_jobs, submission.workspace.name, submission.warning_texts)


def machine_out(choice: Choice) -> MachineOut:
    offer = choice.offer
    return MachineOut(
        choice.source.infra,
        offer.place,
        offer.instance_type,
        str(offer.room),
        offer.spot,
        offer.hourly_cost,
        offer.priced_on,
    )
