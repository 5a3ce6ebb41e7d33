"""Applies a pool file, rolls a pool back, and resizes it. Each records a state for the scheduler to reach."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pools import actions, hookspecs, in_force, secrets, versions
from pools.access import require_pool_owner, visible_pools
from pools.capacity import Room
from pools.infra import ignored_keys, offers
from pools.infra.choice import choose_infra, pins_in
from pools.infra.offers import Source
from pools.models import DEFAULT_POOL, LOCAL, Pool, PoolVersion
from pools.providers.base import Provider
from pools.providers.registry import provider_for
from pools.removal import found_volumes
from pools.volumes import rules as volume_rules
from pools.workers import server_machine
from pools.workers.rooms import distinct_sizes
from skyweb.base.database import writing
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.base.wording import count
from skyweb.spec import Problem, parse
from skyweb.spec.values import Overrides, Parsed, Spec, SpecError, TaskSpec
from users import policy
from users.access import Caller, get_workspace, owned_uploads
from users.models import DEFAULT_WORKSPACE
from users.secrets.references import seal_secrets


@dataclass(frozen=True)
class Draft:
    """A pool file that is ready to be saved."""

    pool: Pool  # Not saved, if the pool is new.
    version: PoolVersion  # Not saved.
    spec: Spec  # What would be in force. Its size may differ from the version's.
    inherited_uploads: tuple[str, ...]
    warnings: list[Problem]
    exposures: list[str]  # Says which of the caller's personal secrets would go into another user's pool.


def apply_pool(
    caller: Caller,
    name: str,
    yaml: str,
    file_name: str = "pool.yaml",
    overrides: Overrides | None = None,
    uploads: Mapping[str, str] | None = None,
    mode: str = PoolVersion.Mode.ROLLING,
    workspace: str | None = None,
    workers: int | None = None,
) -> tuple[Pool, list[Problem]]:
    """Creates or updates a pool from a pool file, and returns the pool and warnings. Raises SpecError or Refused.

    `workers`, if given, is a fixed number of workers that overrides the size in the file.
    """
    caller.require_member("apply pools")
    if mode not in PoolVersion.Mode.values:
        raise Refused(f"mode is {mode!r}. It must be rolling or blue_green.")
    overrides = overrides or Overrides()
    parsed = parse_pool_file(name, yaml, file_name, overrides)
    draft = draft_pool(caller, name, parsed, uploads or {}, mode, workspace, workers, may_import=True)
    dropped = in_force.describe_dropped(draft.pool, draft.spec, overrides) if draft.pool.pk else []
    return save_draft(caller, draft), [*draft.warnings, *map(Problem, [*dropped, *draft.exposures])]


def parse_pool_file(name: str, yaml: str, file_name: str, overrides: Overrides) -> Parsed:
    if name == DEFAULT_POOL:
        raise Refused("The pool `default` takes no file: it is the machines that have joined it. Choose another name.")
    parsed = parse(yaml, file_name, overrides, as_pool=True)
    if parsed.unsupported:
        raise SpecError(*parsed.unsupported)
    if parsed.spec.tasks[0].num_nodes > 1:
        raise Refused(
            f"{file_name}: num_nodes: a worker is one machine. Put it in a job, which then takes several workers."
        )
    return parsed


def draft_pool(
    caller: Caller,
    name: str,
    parsed: Parsed,
    uploads: Mapping[str, str],
    mode: str,
    workspace: str | None,
    workers: int | None = None,
    kept_secrets: Mapping[str, str] | None = None,
    may_import: bool = False,
) -> Draft:
    """Makes the checks that may be slow, and so run outside the write lock. `save_draft` makes the others.

    The values in `kept_secrets` are used instead of stored secrets. It changes nothing, unless `may_import` lets it add
    an SSH infra from SkyPilot's file.
    """
    existing = visible_pools(caller).filter(name=name).first()
    pool = _pool_to_change(caller, name, existing, workspace or parsed.spec.workspace)
    spec, changes = policy.review(caller, "pool", parsed.spec, pool.workspace.name, name)
    limits, notes = spec.pool, changes
    assert limits
    hookspecs.require_destinations(spec.notify, pool.workspace)
    task = spec.tasks[0]
    sources: list[Source] = []
    rooms: list[Room] = []
    if existing and not existing.infra:
        infra, min_workers, max_workers = "", 0, 0
        _require_may_use(caller, spec, infra)
        notes.append(f"Machines join pool {name} by hand, so its size and `resources` have no effect.")
        if pins_in(task, pool.workspace):
            notes.append(f"To move pool {name} onto that infra, bring it down and apply the file again.")
    else:
        infra = choose_infra(caller, pool.workspace, task, pool.infra, may_import)
        min_workers, max_workers = (limits.min_workers, limits.max_workers) if workers is None else (workers, workers)
        _require_may_use(caller, spec, infra)
        provider = provider_for(infra)
        notes += _check_provider(caller, pool, provider, task, max_workers)
        sources, rooms = (
            _sources_and_sizes(provider, task) if provider.elastic else ([], provider.foresee(task.resources))
        )
        if infra == LOCAL and server_machine.admins_only(limits.real_home or limits.any_run_options):
            rooms = [replace(room, admins_only=True) for room in rooms]
    unpinned = any(one.infra for one in task.resources) and not pins_in(task, pool.workspace)
    ignored = ignored_keys.ignored(task, sources) | ({ignored_keys.PIN} if unpinned else set())
    warnings = ignored_keys.update_warnings([*parsed.warnings, *map(Problem, notes)], ignored)
    to_seal = secrets.with_values(parsed, kept_secrets or {})
    version = PoolVersion(
        author=caller.user,
        mode=mode,
        infra=infra,
        yaml=parsed.shown_yaml,
        spec_json=to_json(spec),
        sealed_secrets=seal_secrets(caller, pool.workspace, to_seal),
        sources=list(map(to_json, sources)),
        foreseen_rooms=list(map(to_json, rooms)),
    )
    current_uploads = pool.version.uploads if pool.version else {}
    uploads = owned_uploads(caller, spec, uploads, current_uploads.values())
    if stored := versions.stored_uploads(pool, uploads):
        uploads = current_uploads = stored  # New times alone must not replace workers.
    version.uploads = uploads
    sized = in_force.SIZE.write(spec, ((min_workers, max_workers),)) if infra else spec
    exposures = secrets.describe_exposed(caller, pool, to_seal.spec)
    return Draft(pool, version, sized, tuple(current_uploads.values()), warnings, exposures)


def save_draft(caller: Caller, draft: Draft) -> Pool:
    pool, version, limits, infra = draft.pool, draft.version, draft.spec.pool, draft.version.infra
    assert limits
    with writing():
        # Checked again under the write lock, so that retention cannot delete the uploads before the version is saved.
        owned_uploads(caller, draft.spec, version.uploads, draft.inherited_uploads)
        if pool.pk:
            pool = require_live(pool)
        else:
            pool = actions.create_pool(caller, pool.name, pool.workspace.name)
            found_volumes.inherit_shared(pool, infra)
        volume_rules.check_pool_file(pool, infra, draft.spec.tasks[0])
        outcome = versions.save(pool, version)
        if limits.shared_paths is not None and set(limits.shared_paths) != set(pool.shared_paths):
            actions.set_shared_paths(caller, pool, limits.shared_paths)
        pool.min_workers, pool.max_workers = (limits.min_workers, limits.max_workers) if infra else (0, 0)
        _save_pool(caller, pool, infra, limits.health_check, limits.health_interval)
        size = in_force.size_text(pool.min_workers, pool.max_workers)
        actions.record_event(
            caller, pool, "pool.apply", f"{outcome}, for {size} on {infra}." if infra else f"{outcome}."
        )
    return pool


def rollback(caller: Caller, pool: Pool, to: int | None = None) -> list[Problem]:
    """Makes an earlier version current again: number `to`, or else the last that served. Returns warnings.

    The version's infra and health check come back with it. The pool's size and shared paths stay as they are.
    """
    require_pool_owner(caller, pool)
    caller.require_member("roll pools back")
    pool = require_live(pool)
    version = versions.rollback_target(pool, to)
    warnings = _check_rollback(caller, pool, version)
    with writing():
        checked_at, pool = pool.version_id, require_live(pool)
        if pool.version_id != checked_at:
            raise Conflict(f"Pool {pool} has just changed to {pool.version}. Look at it, and try again.")
        version.refresh_from_db()
        uploads = version.uploads
        owned_uploads(caller, version.spec, uploads, uploads.values())
        volume_rules.check_pool_file(pool, version.infra, version.spec.tasks[0])
        script = pool.health_check if version.health_check is None else version.health_check
        interval = version.health_interval or pool.health_interval
        outcome = versions.go_back(pool, version)
        _save_pool(caller, pool, version.infra, script, interval)
        actions.record_event(caller, pool, "pool.rollback", f"{outcome}.")
    return [Problem(warning) for warning in warnings]


def resize_pool(caller: Caller, pool: Pool, workers: int) -> list[Problem]:
    """Sets a fixed size, without creating a version. Returns warnings."""
    require_pool_owner(caller, pool)
    require_live(pool)
    if pool.job_id:
        raise Refused(f"Pool {pool} has as many workers as its job needs, so it has no size to set.")
    if not (pool.infra and pool.version):
        raise Refused(f"Machines join pool {pool} by hand, so it has no size to set.")
    if workers < 0:
        raise Refused("workers must be 0 or more.")
    if workers > pool.max_workers and not pool.workspace.allows_infra(pool.infra):
        raise Forbidden(f"Workspace {pool.workspace} may not use infra {pool.infra}. An admin can allow it.")
    warnings = (
        _check_provider(caller, pool, provider_for(pool.infra), pool.version.spec.tasks[0], workers) if workers else []
    )
    with writing():
        Pool.objects.filter(id=pool.id).update(min_workers=workers, max_workers=workers)
        actions.record_event(caller, pool, "pool.resize", f"Resized to {count(workers, 'worker')}.")
    return [Problem(warning) for warning in warnings]


def require_live(pool: Pool) -> Pool:
    if live := Pool.objects.filter(id=pool.id, down_requested_at=None).first():
        return live
    raise Conflict(f"Pool {pool} is being brought down. Apply its file again once it is gone.")


def _check_rollback(caller: Caller, pool: Pool, version: PoolVersion) -> list[str]:
    """Refuses a version whose file the caller could not apply now, or whose workers would fail. Returns warnings."""
    spec, infra, instead = version.spec, version.infra, f"Apply its file instead: `skyweb pool apply -p {pool} FILE`."
    if secrets.are_withdrawn(version):
        raise Refused(f"Version {version.number} has secrets of a user who has been deleted. {instead}")
    if policy.review(caller, "pool", spec, pool.workspace.name, pool.name)[1]:
        raise Refused(f"The admin policy would change version {version.number}. {instead}")
    _require_may_use(caller, spec, infra)
    if not infra:
        return []
    if not pool.workspace.allows_infra(infra):
        raise Forbidden(f"Workspace {pool.workspace} may not use infra {infra}. An admin can allow it.")
    warnings = _check_provider(caller, pool, provider_for(infra), spec.tasks[0], pool.max_workers)
    needs_admin = version.has_real_home or (infra == LOCAL and server_machine.admins_only(version.opens_account))
    if needs_admin and not Caller(version.author).is_admin:
        raise Refused(f"Version {version.number} needs an admin as its author, and {version.author} is none. {instead}")
    return warnings


def _require_may_use(caller: Caller, spec: Spec, infra: str) -> None:
    """Refuses the keys of a pool file that open more than the caller may. `infra` is empty for a hand-joined pool."""
    assert spec.pool
    if spec.pool.real_home and infra:
        caller.require_admin(f"give a pool on {infra} the real home, which holds the keys of the workers' account")
    # In an admin's pool, buckets are mounted with the server machine's own cloud credentials.
    if spec.tasks[0].buckets and infra == LOCAL:
        caller.require_own_credentials("mount a bucket in a pool on the server's machine")
    if spec.pool.any_run_options:
        caller.require_admin("let a pool's jobs use any container run option")


def _save_pool(caller: Caller, pool: Pool, infra: str, health_check: str, health_interval: float) -> None:
    if pool.shared_paths and infra != pool.infra:
        caller.require_admin(f"move a pool that has shared paths, because that would open them on {infra}")
    if pool.health_check != health_check:
        pool.workers.filter(version__health_check__isnull=True).exclude(unhealthy="").update(unhealthy="")
    pool.infra = infra
    if health_check:
        # Workers of older versions may run this health check too, and may be on the server's machine.
        actions.require_may_set_script(caller, pool)
    pool.health_check, pool.health_interval = health_check, health_interval
    pool.save()


def _check_provider(caller: Caller, pool: Pool, provider: Provider, task: TaskSpec, workers: int) -> list[str]:
    """Refuses a pool that the caller may not run on this infra, or that the infra cannot hold. Returns warnings."""
    if provider.as_server:
        caller.require_admin(f"use {provider.infra}, whose jobs run as the server's user")
    if provider.elastic and workers > provider.max_workers:
        raise Refused(
            f"{provider.infra} has at most {count(provider.max_workers, 'worker')}, so it cannot hold {workers}."
            " Ask for fewer, or have an admin raise the infra's `--max-workers`."
        )
    return provider.admit(caller, pool, task.resources, workers)


def _sources_and_sizes(provider: Provider, task: TaskSpec) -> tuple[list[Source], list[Room]]:
    """The task's `Source` list on this elastic infra, and the distinct worker sizes of each source's best offer."""
    sources = offers.sources_on([provider], task, offers.pinned_sources([provider], task))
    found, reasons = offers.choices([provider], sources, task)
    if not found:
        raise Refused(f"resources: no worker could be made. {' '.join(reasons)}")
    best_rooms = {choice.source: choice.offer.room for choice in reversed(found)}.values()
    return offers.sources_of(found), distinct_sizes(room for room in best_rooms if room.cpus and room.memory)


def _pool_to_change(caller: Caller, name: str, pool: Pool | None, workspace: str | None) -> Pool:
    """Returns `pool` if the caller may change it, or a new unsaved pool if `pool` is None."""
    if pool is None:
        return Pool(name=name, workspace=get_workspace(caller, workspace or DEFAULT_WORKSPACE))
    require_pool_owner(caller, pool)
    if workspace and workspace != pool.workspace.name:
        raise Refused(f"Pool {pool} belongs to workspace {pool.workspace}, and cannot move to {workspace}.")
    return pool
