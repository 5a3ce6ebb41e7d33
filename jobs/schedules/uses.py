"""Finds the schedules that depend on something, so that a user hears of them before deleting it."""

from collections.abc import Iterator

from django.db.models import OuterRef, Q, QuerySet, Subquery

from jobs.actions.ownership import require_same_owners
from jobs.models import Job, Schedule
from jobs.schedules.frozen import Frozen
from pools.models import Pool
from skyweb.base.errors import Conflict
from skyweb.spec import Spec
from users.access import Caller, visible_workspaces
from users.models import Secret, Workspace
from users.secrets.references import split_reference

MAX_NAMED = 10
# What a deletion does to a schedule's runs.
REFUSED = "will be refused"
OTHER_VALUE = "will get the value of another secret of that name"
OTHER_POOL = "will need another pool"
NEW_STORAGE = "will create it again, without its data"


def schedules_using(
    viewer: Caller, kind: str, name: str, workspace: Workspace | None, outside: bool = False
) -> list[str]:
    schedules = Schedule.objects.order_by("id")
    if outside:
        schedules = schedules.exclude(workspace=workspace)
    elif workspace and kind != "pool":  # The pool `default` serves every workspace.
        schedules = schedules.filter(workspace=workspace)
    if kind == "secret" and name.startswith(f"{Secret.Scope.PERSONAL}."):
        schedules = schedules.filter(owner=viewer.user)
    return _describe(viewer, _FINDERS[kind](schedules, name))


def _describe(viewer: Caller, effects: Iterator[tuple[Schedule, str]]) -> list[str]:
    visible = set(visible_workspaces(viewer).values_list("id", flat=True))
    sentences, others = list[str](), dict[str, int]()
    for schedule, effect in effects:
        if schedule.workspace_id in visible and len(sentences) < MAX_NAMED:
            sentences.append(f"Schedule {schedule.id} ({schedule.name}) uses it, and its runs {effect}.")
        else:
            others[effect] = others.get(effect, 0) + 1
    other = "other " * bool(sentences)
    for effect, number in others.items():
        subject = "schedule uses it, and its" if number == 1 else "schedules use it, and their"
        sentences.append(f"{number:,} {other}{subject} runs {effect}.")
    return sentences


def _using_volume(schedules: QuerySet[Schedule], name: str) -> Iterator[tuple[Schedule, str]]:
    return ((one, REFUSED) for one in schedules.filter(owners__has_key=f"volume {name}"))


def _using_storage(schedules: QuerySet[Schedule], name: str) -> Iterator[tuple[Schedule, str]]:
    for schedule, spec in _specs(schedules, "file_mounts"):
        if any(bucket.name == name for task in spec.tasks for bucket in task.buckets):
            yield schedule, NEW_STORAGE


def _using_destination(schedules: QuerySet[Schedule], name: str) -> Iterator[tuple[Schedule, str]]:
    return ((one, REFUSED) for one, spec in _specs(schedules, name) if name in spec.notify)


def _using_pool(schedules: QuerySet[Schedule], name: str) -> Iterator[tuple[Schedule, str]]:
    latest = Job.objects.filter(submission=OuterRef("latest")).values("pool")[:1]
    pools = Pool.objects.filter(name=name, removed_at=None, job_id=None)
    using = schedules.alias(latest_pool=Subquery(latest)).filter(
        Q(pool__in=pools) | Q(pool=None, latest_pool__in=pools)
    )
    return ((one, REFUSED if one.pool_id else OTHER_POOL) for one in using)


def _using_secret(schedules: QuerySet[Schedule], reference: str) -> Iterator[tuple[Schedule, str]]:
    scope, name = split_reference(reference)
    scoped, plain = f"secret {reference}", f"secret {name}"
    namesakes = sorted(Secret.objects.filter(name=name), key=lambda secret: Secret.Scope.values.index(secret.scope))
    for schedule in schedules.filter(owners__has_any_keys=[scoped, plain]).select_related("owner"):
        usable = [secret for secret in namesakes if _is_usable(secret, schedule)]
        if scoped in schedule.owners:
            yield schedule, REFUSED
        elif usable and usable[0].scope == scope:
            yield schedule, OTHER_VALUE if usable[1:] and _is_trusted(usable[1], schedule) else REFUSED


def _is_trusted(secret: Secret, schedule: Schedule) -> bool:
    try:
        require_same_owners(schedule.owners, {f"secret {secret.name}": secret.owner_id}, schedule.owner)
    except Conflict:
        return False
    return True


def _is_usable(secret: Secret, schedule: Schedule) -> bool:
    if secret.scope == Secret.Scope.PERSONAL:
        return secret.owner_id == schedule.owner_id
    return secret.workspace_id in (None, schedule.workspace_id)


def _specs(schedules: QuerySet[Schedule], word: str) -> Iterator[tuple[Schedule, Spec]]:
    """Parsing is slow, so this skips the schedules whose file and `--notify` lack `word`."""
    for schedule in schedules:
        frozen = Frozen.for_display(schedule)
        if word in f"{frozen.launch.yaml} {frozen.launch.overrides.notify}".lower() and frozen.parsed:
            yield schedule, frozen.parsed.spec


_FINDERS = {
    "volume": _using_volume,
    "storage": _using_storage,
    "destination": _using_destination,
    "pool": _using_pool,
    "secret": _using_secret,
}
