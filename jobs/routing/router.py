"""Where a submission's tasks go: to a pool, to machines of their own, or nowhere, and then why."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from jobs.models import Allocation, Shape, Submission
from jobs.planner.placement import could_fit
from jobs.planner.request import Part, Request
from jobs.routing.limits import Limits
from jobs.routing.shapes import part_of, shape_of
from pools.access import LOCAL_IS_FOR_ADMINS, get_pool_to_launch_in, refuse_job_pool, visible_pools
from pools.capacity import Need, describe_rooms
from pools.infra import ignored_keys, offers
from pools.infra.offers import Choice
from pools.models import DEFAULT_POOL, LOCAL, Pool, PoolVersion
from pools.providers.base import Provider
from pools.providers.registry import is_fixed
from pools.volumes import rules as volume_rules
from pools.workers.abilities import job_pool_ability
from pools.workers.rooms import possible_rooms
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.base.wording import count
from skyweb.spec.values import Accelerator, ArraySpec, TaskSpec
from users.access import Caller
from users.models import Role


@dataclass(frozen=True)
class Route:
    """One task's. A group's first task stands for the whole group."""

    pool: Pool | None  # None for machines of its own.
    request: Request
    choices: list[Choice] = field(default_factory=list)  # For those machines, the first that would be tried first.


def shapes_for(caller: Caller, submission: Submission) -> list[Shape]:
    """One for each task. If they need a pool of their own it is made, and `name_job_pool` must follow."""
    routes = route(caller, submission)
    own = None if all(one.pool for one in routes) else _make_own_pool(submission, routes)
    shapes = []
    for one in routes:
        pool = one.pool or own
        assert pool
        shapes.append(shape_of(pool.id, one.request))
        shapes[-1].pool = pool
    return shapes


def name_job_pool(shapes: Sequence[Shape], job_id: int) -> None:
    """Names the pool that was made for a job, now that the job has its id."""
    for shape in shapes:
        if shape.pool.job_id is not None:
            shape.pool.job_id, shape.pool.name = job_id, f"job-{job_id}"
            shape.pool.save(update_fields=["job_id", "name"])


def route(caller: Caller, submission: Submission) -> list[Route]:
    """It also settles the submission's warnings about the keys whose effect depends on the place."""
    router, stages = _Router(caller, submission), range(len(submission.spec.tasks))
    units = [list(stages)] if submission.spec.kind == "group" else [[stage] for stage in stages]
    routes = [one for unit in units for one in router.route(unit)]
    submission.warnings = ignored_keys.settle(submission.warnings, router.ignored)
    return routes


class _Router:
    def __init__(self, caller: Caller, submission: Submission) -> None:
        self.caller, self.submission, self.tasks = caller, submission, submission.spec.tasks
        self.by_admin = submission.owner.role == Role.ADMIN and not _is_exposed(caller)
        self.ignored: set[str] = set()

    @cached_property
    def providers(self) -> list[Provider]:
        return offers.configured_providers()

    def route(self, stages: list[int]) -> list[Route]:
        """For the tasks that run together: a pool that is pinned, the infra that is, any pool, then any infra."""
        submission, tasks = self.submission, [self.tasks[stage] for stage in stages]
        subject = "The group" if submission.spec.kind == "group" else f"Task {tasks[0].name}"
        pools, may_own = _candidates(self.caller, submission), not submission.named_pool
        mounted = [volume_rules.named_in(task, submission.workspace_id) for task in tasks]
        only_on = None
        if wanted := [volume for each in mounted for volume in each]:
            pools, only_on = volume_rules.pools_with(pools, wanted), wanted[0].infra
        pins = {resources.infra.lower() for task in tasks for resources in task.resources if resources.infra}
        elastic = [provider for provider in self.providers if provider.elastic] if pins else []
        pinned = {source.infra for task in tasks for source in offers.pinned_sources(elastic, task)}
        meant = [pool for pool in pools if _is_meant(pool, pins) or (pool.infra in pinned and (wanted or not may_own))]
        if may_own and not wanted and (meant or pinned):
            pools = meant

        parts = [
            part_of(task, not may_own, volume_rules.required_abilities(each))
            for task, each in zip(tasks, mounted, strict=True)
        ]
        known, reasons = {}, list[str]()
        for pool in pools:
            if rooms := possible_rooms(pool):
                known[pool] = rooms
                if could_fit(self._request(parts, pool), rooms):
                    return self._in_pool(pool, tasks, parts, bool(pins) and pool not in meant)
        # A pool whose workers have yet to show their size may turn out to serve.
        unknown = [pool for pool in pools if pool not in known and (pool.infra or not known)]
        if may_own and only_on != "" and not any(pool.infra for pool in unknown) and (pinned or not meant):
            found = [self._choices(task, sum(one.num_nodes for one in tasks), only_on, reasons) for task in tasks]
            if all(found):
                own = list(map(_own_part, parts, stages, found))
                return self._routes(None, own, found)
        if unknown and (unknown[0].infra or not reasons):
            return self._in_pool(unknown[0], tasks, parts, bool(pins) and unknown[0] not in meant)
        request = self._request(parts)
        if any(could_fit(replace(request, by_admin=True), rooms) for rooms in known.values()):
            raise Forbidden(LOCAL_IS_FOR_ADMINS)
        if reasons and not known:
            raise Refused(f"{subject} can get no machine: it asks for {request}. {' '.join(dict.fromkeys(reasons))}")
        has = "; ".join(f"pool {pool} has {describe_rooms(rooms, request.requires)}" for pool, rooms in known.items())
        raise Refused(
            f"{subject} can never fit: it asks for {request}, and {has or 'this workspace has no pool'}."
            + "".join(f" {reason}" for reason in dict.fromkeys(reasons))
            + " Ask for less, add a worker, or name another pool with --pool."
        )

    def _request(self, parts: Sequence[Part], pool: Pool | None = None) -> Request:
        if pool and pool.stands_for:
            parts = [
                replace(part, alternatives=tuple(_as_in(pool, one) for one in part.alternatives)) for part in parts
            ]
        return Request(
            tuple(parts), self.by_admin, owner=self.submission.owner_id, workspace=self.submission.workspace_id
        )

    def _routes(self, pool: Pool | None, parts: list[Part], found: Sequence[list[Choice]]) -> list[Route]:
        requests = [self._request(parts, pool), *(self._request([part], pool) for part in parts[1:])]
        return [Route(pool, request, choices) for request, choices in zip(requests, found, strict=True)]

    def _in_pool(self, pool: Pool, tasks: list[TaskSpec], parts: list[Part], pin_ignored: bool) -> list[Route]:
        self.ignored.update(*map(ignored_keys.ignored, tasks), [ignored_keys.PIN] * pin_ignored)
        return self._routes(pool, parts, [[] for _ in tasks])

    def _choices(self, task: TaskSpec, nodes: int, only_on: str | None, reasons: list[str]) -> list[Choice]:
        workspace, usable = self.submission.workspace, []
        providers = [one for one in self.providers if one.elastic and only_on in (None, one.infra)]
        pinned = offers.pinned_sources(providers, task)
        for source in offers.sources_on(providers, task, pinned):
            provider = next(one for one in providers if one.infra == source.infra)
            if not workspace.allows_infra(source.infra):
                reasons += [f"Workspace {workspace} may not use infra {source.infra}."] * (source in pinned)
            elif provider.as_server and not self.by_admin:
                reasons.append(f"Jobs on {source.infra} run as the server's user, so it is for admins.")
            elif nodes > provider.max_workers:
                reasons.append(f"{source.infra} has at most {count(provider.max_workers, 'worker')}.")
            else:
                usable.append(source)
        found, refusals = offers.choices(providers, usable, task)
        reasons += refusals
        found = self._within_caps(found, task.num_nodes, reasons)
        self.ignored |= ignored_keys.ignored(task, offers.sources_of(found))
        if not pinned and any(resources.infra for resources in task.resources):
            self.ignored.add(ignored_keys.PIN)
        return found

    def _within_caps(self, found: list[Choice], nodes: int, reasons: list[str]) -> list[Choice]:
        """A machine may come with more GPUs than were asked for, and the job would hold them all."""
        for account in Limits().accounts((self.submission.owner_id, self.submission.workspace_id)):
            over = {one.source: gpus for one in found if (gpus := nodes * len(one.offer.room.gpus)) > account.max_gpus}
            cap = f"{account.name} is capped at {count(account.max_gpus, 'GPU')}"
            reasons += [f"What {one.infra} offers has {count(gpus, 'GPU')}, and {cap}." for one, gpus in over.items()]
            found = [one for one in found if one.source not in over]
        return found


def _own_part(part: Part, stage: int, found: list[Choice]) -> Part:
    """Each node has the whole of a machine that was made for it.

    The caps count the most GPUs that one may have. Else it could be rented, found too large, and rented again.
    """
    gpus = max(len(choice.offer.room.gpus) for choice in found)
    needs = (
        Need(
            accelerator=replace(need.accelerator or Accelerator(), count=gpus) if gpus else None,
            whole_worker=True,
            requires=(job_pool_ability(stage + 1, index),),
        )
        for index, need in enumerate(part.alternatives)
    )
    return replace(part, alternatives=tuple(needs))


def _make_own_pool(submission: Submission, routes: list[Route]) -> Pool:
    spec, sources = submission.spec, [offers.sources_of(one.choices) for one in routes]
    used = [source.infra for each in sources for source in each]
    limit = sum(provider.max_workers for provider in offers.configured_providers() if provider.infra in used)
    pool = Pool.objects.create(
        name=f"job-{secrets.token_hex(8)}",
        job_id=0,
        workspace=submission.workspace,
        owner=submission.owner,
        infra=used[0],
        max_workers=min(limit, submission.num_jobs * max(task.num_nodes for task in spec.tasks)),
    )
    for stage, each in enumerate(sources):
        if each:
            # A machine needs no script or variable, and each task may have a large copy of them.
            task = replace(spec.tasks[stage], setup="", run="", event_callback="", envs={}, secrets={})
            alone = pack(to_json(replace(spec, tasks=(task,), array=ArraySpec())))
            fields = {"infra": each[0].infra, "spec_json": alone, "sources": list(map(to_json, each))}
            PoolVersion.objects.create(pool=pool, number=stage + 1, author=submission.owner, **fields)
    return pool


def _is_meant(pool: Pool, pins: set[str]) -> bool:
    """Whether an admin has mapped one of these pins to it, or it is on the fixed hosts that one names."""
    infra = LOCAL if pool.name == DEFAULT_POOL else pool.infra.lower()
    kind = infra.partition("/")[0]
    names = [*pool.stands_for, *([infra] if pins and is_fixed(kind) else [])]
    return any(
        f"{pin}/".startswith(f"{name}/") or (name.startswith(f"{pin}/") and is_fixed(pin))
        for pin in pins
        for name in names
    )


def _as_in(pool: Pool, need: Need) -> Need:
    """A GPU's name that is mapped to the pool means any of its GPUs."""
    if need.accelerator and need.accelerator.name.lower() in pool.stands_for:
        return replace(need, accelerator=replace(need.accelerator, name=""))
    return need


def _is_exposed(caller: Caller) -> bool:
    """Whether it is the token of a job that has been where others could read it, which is any other worker."""
    if caller.job_id is None:
        return False
    placed = Allocation.objects.filter(job_id=caller.job_id).exclude(worker=None)
    return placed.exclude(worker__on_server=True, worker__separate_user=False).exists()


def _candidates(caller: Caller, submission: Submission) -> list[Pool]:
    """In order of preference. The pool `default` serves every workspace that may use local infra."""
    workspace = submission.workspace
    if submission.named_pool:
        pool = _named_pool(caller, submission)
        if pool.name == DEFAULT_POOL and not workspace.allows_infra("local"):
            raise Forbidden(f"Workspace {workspace} may not use local infra, which includes the pool `default`.")
        if pool.down_requested_at:
            raise Conflict(f"Pool {pool} is being brought down.")
        refuse_job_pool(pool)
        if pool.name != DEFAULT_POOL and pool.workspace_id != submission.workspace_id:
            raise Refused(f"Pool {pool} belongs to workspace {pool.workspace}, not to {submission.workspace}.")
        return [pool]
    seen = visible_pools(Caller(caller.user)).select_related(None).select_related("owner")
    serving = (pool for pool in seen if not pool.down_requested_at and _serves_unasked(pool, submission))
    return sorted(serving, key=lambda pool: pool.name != DEFAULT_POOL)


def _named_pool(caller: Caller, submission: Submission) -> Pool:
    with suppress(NotFound):
        if (pool := get_pool_to_launch_in(caller, submission.named_pool)).id == submission.pool_id:
            return pool
    raise Conflict(
        f"The pool {submission.named_pool} that this was made for has been deleted, or is out of your reach."
        " Launch or schedule the file anew, to choose among today's pools."
    )


def _serves_unasked(pool: Pool, submission: Submission) -> bool:
    if pool.name == DEFAULT_POOL:
        return submission.workspace.allows_infra("local")
    # A pool's owner sees its jobs' code and secrets, so another member's pool gets only the jobs that name it.
    trusted = pool.owner is None or pool.owner.role == Role.ADMIN or pool.owner_id == submission.owner_id
    trusted = trusted or bool(pool.stands_for)  # An admin has vouched for it.
    return trusted and pool.workspace_id == submission.workspace_id
