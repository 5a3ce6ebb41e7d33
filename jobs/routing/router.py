"""Chooses a pool for each task of a submission, or else creates a job pool to rent machines for it.

A task is pinned if its resources name an `infra`. The order of preference is a pool that matches the pin, the pinned
infra, any pool that the task fits, and then any elastic infra. If there is none, the launch is refused with the
reasons.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from jobs.models import Allocation, Shape, Submission
from jobs.planner.placement import could_fit
from jobs.planner.request import Part, Request
from jobs.routing.candidates import candidate_pools, matches_pin
from jobs.routing.limits import Limits
from jobs.routing.shapes import part_of, shape_of
from pools.capacity import ASSUMED, Need, Room, describe_rooms
from pools.infra import ignored_keys, offers
from pools.infra.offers import Choice
from pools.models import Pool, PoolVersion, Worker
from pools.providers.base import Provider
from pools.providers.registry import class_of
from pools.volumes import rules as volume_rules
from pools.workers import server_machine
from pools.workers.abilities import job_pool_ability
from pools.workers.rooms import possible_rooms
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import count
from skyweb.spec.containers import image_of
from skyweb.spec.values import Accelerator, ArraySpec, TaskSpec, split_infra
from users.access import Caller
from users.models import Role

_SUDO_REMEDY = (
    "A job has sudo and apt in a container, and on a Debian or Ubuntu worker with namespaces and overlayfs. Set"
    " `image_id: docker:IMAGE`, install with pip or conda, or add `|| true` to the line if the job can do without it."
)


@dataclass(frozen=True)
class Route:
    """Where one task goes. For a group's first task, `request` covers all the members, so that they start together."""

    pool: Pool | None  # None if the task gets a job pool.
    request: Request
    choices: list[Choice] = field(default_factory=list)  # For a job pool: the offers, in the order to try.


def shapes_for(caller: Caller, submission: Submission, first_stage: int = 0) -> list[Shape]:
    """Returns a shape for each task. It may create a job pool, so call `name_job_pool` once the job exists."""
    routes = route(caller, submission, first_stage)
    job_pool = None if all(task_route.pool for task_route in routes) else _create_job_pool(submission, routes)
    shapes = []
    for task_route in routes:
        pool = task_route.pool or job_pool
        assert pool
        shapes.append(shape_of(pool.id, task_route.request))
        shapes[-1].pool = pool
    return shapes


def name_job_pool(shapes: Sequence[Shape], job_id: int) -> None:
    """Gives the job pool, if one was created, its job's id and its final name."""
    for shape in shapes:
        if shape.pool.job_id is not None:
            shape.pool.job_id, shape.pool.name = job_id, f"job-{job_id}"
            shape.pool.save(update_fields=["job_id", "name"])


def route(caller: Caller, submission: Submission, first_stage: int = 0) -> list[Route]:
    """Returns a Route for each task, and warns on the submission of task file keys that have no effect there.

    The stages before `first_stage` will not run, so they need not fit anywhere. They get that stage's pool.
    """
    router, stages = _Router(caller, submission), range(first_stage, len(submission.spec.tasks))
    units = [list(stages)] if submission.spec.kind == "group" else [[stage] for stage in stages]
    routes = [task_route for unit in units for task_route in router.route(unit)]
    submission.set_warnings(ignored_keys.update_warnings(submission.get_warnings(), router.ignored))
    return [replace(routes[0], choices=[])] * first_stage + routes


class _Router:
    def __init__(self, caller: Caller, submission: Submission) -> None:
        self.caller, self.submission, self.tasks = caller, submission, submission.spec.tasks
        self.by_admin = submission.owner.role == Role.ADMIN and not _is_exposed_job_token(caller)
        self.ignored: set[str] = set()  # The task file's keys that have no effect where the tasks go.

    @cached_property
    def providers(self) -> list[Provider]:
        return offers.configured_providers()

    def route(self, stages: list[int]) -> list[Route]:
        """Routes the tasks that must start together: one task, or all the members of a group."""
        submission, tasks = self.submission, [self.tasks[stage] for stage in stages]

        # Narrow the candidate pools by the tasks' volumes and pins.
        pools, may_use_job_pool = candidate_pools(self.caller, submission), not submission.named_pool
        mounted = [volume_rules.named_in(task, submission.workspace_id) for task in tasks]
        volume_infra = None  # The infra that has the volumes. It is "" if they are on a worker that joined by hand.
        if volumes := [volume for task_volumes in mounted for volume in task_volumes]:
            pools, volume_infra = volume_rules.pools_with(pools, volumes), volumes[0].infra
        pins = {resources.infra.lower() for task in tasks for resources in task.resources if resources.infra}
        elastic = [provider for provider in self.providers if provider.elastic] if pins else []
        pinned_infras = {source.infra for task in tasks for source in offers.pinned_sources(elastic, task)}
        pinned_pools = [
            pool
            for pool in pools
            if matches_pin(pool, pins) or (pool.infra in pinned_infras and (volumes or not may_use_job_pool))
        ]
        if may_use_job_pool and not volumes and (pinned_pools or pinned_infras):
            pools = pinned_pools

        in_group = submission.spec.kind == "group"
        parts = [
            part_of(task, not may_use_job_pool, volume_rules.required_abilities(task_volumes), in_group)
            for task, task_volumes in zip(tasks, mounted, strict=True)
        ]

        # Take the first pool that is known to fit.
        rooms_by_pool, reasons = {}, list[str]()
        for pool in pools:
            if rooms := possible_rooms(pool):
                rooms_by_pool[pool] = rooms
                if could_fit(self._request(parts, pool), rooms):
                    return self._in_pool(pool, tasks, parts, bool(pins) and pool not in pinned_pools)

        # A pool whose workers' size is unknown may turn out to fit. If such a pool has an infra, prefer it to renting
        # machines in a job pool. If its workers join by hand, use it only as a last resort.
        unsized = [pool for pool in pools if pool not in rooms_by_pool and (pool.infra or not rooms_by_pool)]
        if (
            may_use_job_pool
            and volume_infra != ""
            and not any(pool.infra for pool in unsized)
            and (pinned_infras or not pinned_pools)
        ):
            choices = [
                self._choices(task, sum(member.num_nodes for member in tasks), volume_infra, reasons) for task in tasks
            ]
            if all(choices):
                job_pool_parts = list(map(_job_pool_part, parts, stages, choices))
                return self._routes(None, job_pool_parts, choices)
        if unsized and (unsized[0].infra or not reasons):
            return self._in_pool(unsized[0], tasks, parts, bool(pins) and unsized[0] not in pinned_pools)
        subject = "The group" if in_group else f"Task {tasks[0].name}"
        raise _refusal(subject, self._request(parts), rooms_by_pool, list(dict.fromkeys(reasons)))

    def _request(self, parts: Sequence[Part], pool: Pool | None = None) -> Request:
        needs = (need for part in parts for need in part.alternatives)
        if pool and (pool.stands_for or any(need.ports or need.requires for need in needs)):
            parts = [
                replace(part, alternatives=tuple(_need_in(pool, need) for need in part.alternatives)) for part in parts
            ]
        owner, workspace = self.submission.owner_id, self.submission.workspace_id
        return Request(tuple(parts), self.by_admin, owner, workspace, min_version=pool.highest_version if pool else 0)

    def _routes(self, pool: Pool | None, parts: list[Part], choices_by_task: Sequence[list[Choice]]) -> list[Route]:
        requests = [self._request(parts, pool), *(self._request([part], pool) for part in parts[1:])]
        return [Route(pool, request, choices) for request, choices in zip(requests, choices_by_task, strict=True)]

    def _in_pool(self, pool: Pool, tasks: list[TaskSpec], parts: list[Part], pin_ignored: bool) -> list[Route]:
        self.ignored.update(*map(ignored_keys.ignored, tasks), [ignored_keys.PIN] * pin_ignored)
        return self._routes(pool, parts, [[] for _ in tasks])

    def _choices(self, task: TaskSpec, nodes: int, volume_infra: str | None, reasons: list[str]) -> list[Choice]:
        """Returns the offers that the task could rent, best first, and adds to `reasons` why others are ruled out."""
        workspace, usable = self.submission.workspace, []
        providers = [
            provider for provider in self.providers if provider.elastic and volume_infra in (None, provider.infra)
        ]
        pinned = offers.pinned_sources(providers, task)
        for source in offers.sources_on(providers, task, pinned):
            provider = next(provider for provider in providers if provider.infra == source.infra)
            if not workspace.allows_infra(source.infra):
                reasons += [f"Workspace {workspace} may not use infra {source.infra}."] * (source in pinned)
            elif provider.as_server and not self.by_admin:
                reasons.append(f"Jobs on {source.infra} run as the server's user, so only admins may use it.")
            elif nodes > provider.max_workers:
                reasons.append(f"{source.infra} has at most {count(provider.max_workers, 'worker')}.")
            else:
                usable.append(source)
        choices, refusals = offers.choices(providers, usable, task)
        reasons += refusals
        choices = self._within_caps(choices, task.num_nodes, reasons)
        self.ignored |= ignored_keys.ignored(task, offers.sources_of(choices))
        if not pinned and any(resources.infra for resources in task.resources):
            self.ignored.add(ignored_keys.PIN)
        return choices

    def _within_caps(self, choices: list[Choice], nodes: int, reasons: list[str]) -> list[Choice]:
        """Drops the offers that exceed a GPU cap. A job holds all of a machine's GPUs, even if it asked for fewer."""
        for account in Limits().accounts((self.submission.owner_id, self.submission.workspace_id)):
            over = {
                choice.source: gpus
                for choice in choices
                if (gpus := nodes * len(choice.offer.room.gpus)) > account.max_gpus
            }
            cap = f"{account.name} is capped at {count(account.max_gpus, 'GPU')}"
            reasons += [
                f"The offer on {source.infra} has {count(gpus, 'GPU')}, and {cap}." for source, gpus in over.items()
            ]
            choices = [choice for choice in choices if choice.source not in over]
        return choices


def _refusal(subject: str, request: Request, rooms_by_pool: dict[Pool, list[Room]], reasons: list[str]) -> Exception:
    """Returns the error for a task that has nowhere to run.

    `rooms_by_pool` has the pools that the task did not fit, and `reasons` says why no machine can be rented.
    """
    if any(could_fit(replace(request, by_admin=True), rooms) for rooms in rooms_by_pool.values()):
        return Forbidden(server_machine.refusal())
    if reasons and not rooms_by_pool:
        return Refused(f"{subject} cannot get a machine: it asks for {request}. {' '.join(reasons)}")
    sizes = (f"pool {pool} has {describe_rooms(rooms, request.requires)}" for pool, rooms in rooms_by_pool.items())
    roots = [word for word in request.requires if word in ASSUMED]
    if any(room.lacks(roots) for rooms in rooms_by_pool.values() for room in rooms):
        reasons = [*reasons, _SUDO_REMEDY]
    return Refused(
        f"{subject} can never fit: it asks for {request}, and {'; '.join(sizes) or 'this workspace has no pool'}."
        + "".join(f" {reason}" for reason in reasons)
        + " Ask for less, add a worker, or name another pool with --pool."
    )


def _job_pool_part(part: Part, stage: int, choices: list[Choice]) -> Part:
    """Rewrites a part for a job pool: each node needs the whole of a machine that was created for it.

    Each Need asks for as many GPUs as the largest offer has, so that the caps count that many. Otherwise a machine
    could be rented, turn out to exceed a cap, and be rented again without end.
    """
    gpus = max(len(choice.offer.room.gpus) for choice in choices)
    needs = (
        Need(
            accelerator=replace(need.accelerator or Accelerator(), count=gpus) if gpus else None,
            whole_worker=True,
            requires=(job_pool_ability(stage + 1, index),),
            ports=need.ports,
            may_move_ports=need.may_move_ports,
        )
        for index, need in enumerate(part.alternatives)
    )
    return replace(part, alternatives=tuple(needs))


def _create_job_pool(submission: Submission, routes: list[Route]) -> Pool:
    spec, sources = submission.spec, [offers.sources_of(task_route.choices) for task_route in routes]
    used = [source.infra for stage_sources in sources for source in stage_sources]
    limit = sum(provider.max_workers for provider in offers.configured_providers() if provider.infra in used)
    pool = Pool.objects.create(
        name=f"job-{secrets.token_hex(8)}",
        job_id=0,  # `name_job_pool` replaces this id and the name once the job exists.
        workspace=submission.workspace,
        owner=submission.owner,
        infra=used[0],
        max_workers=min(limit, submission.num_jobs * max(task.num_nodes for task in spec.tasks)),
    )
    for stage, stage_sources in enumerate(sources):
        if stage_sources:
            # Provisioning needs no scripts or variables, and they can be large, so leave them out.
            task = replace(spec.tasks[stage], setup="", run="", event_callback="", envs={}, secrets={})
            spec_json = pack(to_json(replace(spec, tasks=(task,), array=ArraySpec())))
            fields = {
                "infra": stage_sources[0].infra,
                "spec_json": spec_json,
                "sources": list(map(to_json, stage_sources)),
            }
            PoolVersion.objects.create(pool=pool, number=stage + 1, author=submission.owner, **fields)
    return pool


def _need_in(pool: Pool, need: Need) -> Need:
    """Returns the need, changed to accept any GPU model if an admin has mapped its GPU name to the pool.

    A job that runs in the pool's image is in a container, and so cannot have a network of its own, nor needs the
    worker's sudo. That is not so in a pod, which is the worker itself.
    """
    is_affected = need.may_move_ports or any(word in ASSUMED for word in need.requires)
    if is_affected and pool.version and image_of(pool.version.spec.tasks[0].resources[0]):
        in_pod = pool.infra and "image" in class_of(split_infra(pool.infra).kind).honours
        requires = tuple(word for word in need.requires if in_pod or word not in ASSUMED)
        need = replace(need, may_move_ports=False, requires=requires)
    if need.accelerator and need.accelerator.name.lower() in pool.stands_for:
        return replace(need, accelerator=replace(need.accelerator, name=""))
    return need


def _is_exposed_job_token(caller: Caller) -> bool:
    """Whether the caller is a job whose token a non-admin could have read. Such a job launches without admin rights.

    The token is safe only on the server's machine, and only where no member's code could run beside the job.
    """
    if caller.job_id is None:
        return False
    placed = Allocation.objects.filter(job_id=caller.job_id).values("worker_id")
    return not all(map(server_machine.keeps_admins_secrets, Worker.objects.filter(id__in=placed)))
