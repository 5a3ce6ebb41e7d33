"""Actions that create, edit, pause, resume and delete schedules."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db.models import Case, Q, QuerySet, When
from django.utils import timezone

from jobs.actions import ownership
from jobs.actions.preview import preview
from jobs.actions.submit import Launch, draft, fingerprint_of
from jobs.models import Schedule, Submission
from jobs.schedules import cron
from jobs.schedules.frozen import Frozen, launch_of, owner_of
from jobs.storage.uploads import require_stored
from skyweb.base.database import writing
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Forbidden, NotFound
from skyweb.base.wording import listed
from skyweb.spec import parse
from users import audit
from users.access import Caller, visible_workspaces
from users.encryption import seal

MAX_SCHEDULES = 100  # The most schedules that one user may have.
TIMING_FIELDS = ("cron", "time_zone", "overlap", "missed")
NOT_EDITS = ("overrides", "command", "git_commit", "secret_files")  # These only contain or describe other fields.


@dataclass(frozen=True)
class Timing:
    cron: str
    time_zone: str = "UTC"
    overlap: str = Schedule.Overlap.SKIP
    missed: str = Schedule.Missed.ONCE


@dataclass(frozen=True)
class _Edit:
    launch: Launch
    submission: Submission
    names: list[str]  # The fields that differ. The audit log gets no values, since they may be secret.


def visible_schedules(caller: Caller) -> QuerySet[Schedule]:
    found = Schedule.objects.filter(workspace__in=visible_workspaces(caller))
    return found.select_related("owner", "workspace").defer("sealed_launch", "yaml").order_by("id")


def get_schedule(caller: Caller, schedule_id: int) -> Schedule:
    if schedule := visible_schedules(caller).filter(id=schedule_id).first():
        return schedule
    raise NotFound(f"There is no schedule {schedule_id}. `skyweb schedules` lists them.")


def refused_schedules(caller: Caller, since: datetime) -> QuerySet[Schedule]:
    """The schedules that had a run refused since then, and the unpaused ones whose last launch was refused."""
    refused = Q(refused_at__gte=since) | (~Q(refusal="") & ~Q(next_at=None))
    own_first = Case(When(owner=caller.user, then=0), default=1)
    return visible_schedules(caller).filter(refused).order_by(own_first, "-refused_at", "id")


def create_schedule(
    caller: Caller, launch: Launch, timing: Timing, idempotency_key: str = "", dry_run: bool = False
) -> tuple[Schedule, list[str]]:
    """Returns the new schedule and the task file's warnings. Refuses anything that a launch would refuse now."""
    caller.require_member("make schedules")
    caller.require_own_credentials("make schedules")
    fingerprint, own = fingerprint_of([to_json(launch), to_json(timing)]), caller.user.schedules.all()
    schedule = Schedule(owner=caller.user, idempotency_key=idempotency_key, fingerprint=fingerprint)
    _set_timing(schedule, timing)
    _plan(schedule)
    submission, _ = draft(caller, launch)
    with nullcontext() if dry_run else writing(wake=None):
        if idempotency_key and (earlier := own.filter(idempotency_key=idempotency_key).first()):
            if earlier.fingerprint != fingerprint:
                raise Conflict("That Idempotency-Key was used for a different request. Use a new key for each one.")
            return earlier, submission.warning_texts
        if own.count() >= MAX_SCHEDULES:
            raise Conflict(f"A user may have at most {MAX_SCHEDULES} schedules. Delete one first.")
        _set_launch(schedule, launch, submission)
        if not dry_run:
            require_stored(schedule.uploads)
            schedule.save()
            audit.record(caller, "schedule.create", f"{schedule}: {schedule.cron} in {schedule.time_zone}")
    return schedule, submission.warning_texts


def update_schedule(
    caller: Caller, schedule_id: int, changes: Mapping[str, Any], dry_run: bool = False
) -> tuple[Schedule, list[str]]:
    """Changes only what is given, and returns the schedule and the task file's warnings.

    The keys of `changes` are `paused`, and fields of Timing, Launch and Overrides. None removes a value. The
    variables, secrets, sweep and uploads are merged by key.
    """
    read = get_to_change(caller, schedule_id)
    if changes.keys() - {"paused"}:
        caller.require_own_credentials("edit schedules")
    to_launch = {name: value for name, value in changes.items() if name not in ("paused", *TIMING_FIELDS)}
    edit = _draft_edit(caller, read, to_launch) if to_launch else None
    with nullcontext() if dry_run else writing(wake=None):
        schedule = get_to_change(caller, schedule_id)
        if edit and schedule.edited_at != read.edited_at:
            raise Conflict(f"{schedule.edited_by} has just edited {schedule}. Look at it, and try again.")
        edited = _edit_timing(schedule, changes)
        if edit:
            if edit.submission.workspace_id == schedule.workspace_id:
                owners = ownership.owners_now(edit.submission, with_secrets=True)
                ownership.require_same_owners(schedule.owners, owners, schedule.owner)
            _set_launch(schedule, edit.launch, edit.submission)
            edited += edit.names
        if edited and not dry_run:
            require_stored(edit.submission.uploads if edit else {})
            schedule.edited_at, schedule.edited_by = timezone.now(), caller.user.username
            schedule.save()
            audit.record(caller, "schedule.update", f"{schedule}: {listed(edited, 100)}")
        if "paused" in changes and not dry_run:
            schedule = set_paused(caller, schedule_id, changes["paused"])
    warnings = edit.submission.warning_texts if edit else []
    if edited and caller.user == read.owner and read.edited_by not in ("", caller.user.username):
        warnings.append(f"{read.edited_by} was the last to edit this schedule. Check what it runs.")
    return schedule, warnings


def set_paused(caller: Caller, schedule_id: int, paused: bool) -> Schedule:
    """Pauses or resumes a schedule. Runs that fall in a pause are not recorded as missed, and never launched."""
    if not paused:
        caller.require_own_credentials("resume schedules")
    with writing(wake=None):
        schedule = get_to_change(caller, schedule_id)
        if paused != (schedule.next_at is None):
            _plan(schedule, paused)
            schedule.save(update_fields=["next_at", "planned_at", "active_since"])
            audit.record(caller, "schedule.pause" if paused else "schedule.resume", str(schedule))
    return schedule


def delete_schedule(caller: Caller, schedule_id: int) -> None:
    """Deletes a schedule. Its jobs are kept, and running ones continue."""
    with writing(wake=None):
        schedule = get_to_change(caller, schedule_id)
        audit.record(caller, "schedule.delete", str(schedule))
        schedule.delete()


def deletion_losses(schedule: Schedule) -> list[str]:
    frozen = Frozen.for_display(schedule)
    has_values = bool(frozen.parsed and any(frozen.parsed.secret_values))
    parts = ["its file", *["its uploads"] * bool(schedule.uploads), *["the secrets given to it"] * has_values]
    return [
        "It launches nothing more. The jobs that it has launched stay.",
        f"The list of its runs is lost, and so {'are' if parts[1:] else 'is'} {listed(parts)}.",
    ]


def get_to_change(caller: Caller, schedule_id: int) -> Schedule:
    caller.require_member("change schedules")
    if not caller.may_change((schedule := get_schedule(caller, schedule_id)).owner_id):
        raise Forbidden(f"Only its owner or an admin may change schedule {schedule_id}.")
    return schedule


def _set_timing(schedule: Schedule, timing: Timing) -> None:
    schedule.cron, schedule.time_zone = cron.checked(timing.cron, timing.time_zone, timezone.now())
    schedule.overlap, schedule.missed = timing.overlap, timing.missed


def _plan(schedule: Schedule, paused: bool = False) -> None:
    schedule.planned_at = schedule.active_since = now = timezone.now()
    schedule.next_at = None if paused else next(cron.times_after(schedule.cron, schedule.time_zone, now))


def _edit_timing(schedule: Schedule, changes: Mapping[str, Any]) -> list[str]:
    """Returns a description of each change, for the audit log."""
    before = {name: getattr(schedule, name) for name in TIMING_FIELDS}
    if changes.keys() & before:
        _set_timing(schedule, Timing(**{name: changes.get(name, value) for name, value in before.items()}))
    changed = [name for name, value in before.items() if getattr(schedule, name) != value]
    if schedule.next_at and {"cron", "time_zone"}.intersection(changed):
        _plan(schedule)
    return [f"{name} to {getattr(schedule, name)}" for name in changed]


def _draft_edit(caller: Caller, schedule: Schedule, changes: Mapping[str, Any]) -> _Edit | None:
    """Validates the edited launch with its owner's rights, as a run would. Returns None if nothing differs."""
    frozen = Frozen(replace(launch_of(schedule), workspace=schedule.workspace.name), schedule.yaml)
    old, launch = frozen.launch, frozen.edited(changes)
    before, after = (vars(one) | vars(one.overrides) for one in (old, launch))
    names = [name for name in before if before[name] != after[name] and name not in NOT_EDITS]
    # Naming its pool again moves a schedule from a deleted pool to the one that has the name now.
    names += ["pool"] * bool("pool" in changes and "pool" not in names and schedule.pool and schedule.pool.removed_at)
    if not names:
        return None
    could_read_secrets = caller.user != schedule.owner and bool(set(names) - {"name", "num_jobs"})
    if could_read_secrets and (frozen.has_secrets or "uploads" in names or _names_secrets(launch)):
        raise Forbidden(
            f"Only {schedule.owner} may change what {schedule} runs, or where, if that involves secrets or new uploads."
            " You may change its name, its times and its number of jobs."
        )
    submission, _ = draft(owner_of(schedule), replace(launch, command=changes.get("command", "")))
    frozen.require_secrets_hidden(submission)
    if "pool" not in changes:
        submission.pool = schedule.pool
    workdirs = [task.workdir for task in submission.spec.tasks if task.workdir]
    same_code = all(old.uploads.get(path) == launch.uploads[path] for path in workdirs) and (
        bool(workdirs) or old.yaml == launch.yaml
    )
    launch = replace(
        launch,
        uploads=submission.uploads,
        command=submission.command,
        git_commit=old.git_commit if same_code else changes.get("git_commit", ""),
        secret_files=sorted({*old.secret_files, *launch.secret_files}),
    )
    return _Edit(launch, submission, names)


def _names_secrets(launch: Launch) -> bool:
    return any(task.secrets for task in parse(launch.yaml, launch.file_name, launch.overrides).spec.tasks)


def _set_launch(schedule: Schedule, launch: Launch, submission: Submission) -> None:
    """Checks that a run would be launched now, and freezes the launch. It saves nothing."""
    preview(Caller(schedule.owner), submission)
    if taken := schedule.owner.schedules.filter(name=submission.spec.name).exclude(id=schedule.id).first():
        raise Conflict(f"{schedule.owner} already has {taken}. Edit that one, or give this one another name.")
    schedule.workspace, schedule.name, schedule.pool = submission.workspace, submission.spec.name, submission.pool
    schedule.owners = ownership.owners_now(submission, with_secrets=True)
    schedule.sealed_launch = seal(to_json(replace(launch, workspace=submission.workspace.name)))
    schedule.yaml, schedule.uploads, schedule.refusal = submission.yaml, submission.uploads, ""
    schedule.notify = submission.spec.notify if "failure" in submission.spec.notify_on else []
