"""Orders and lifts drains."""

from datetime import datetime, timedelta

from django.db.models import QuerySet
from django.utils import timezone

from pools import hookspecs
from pools.access import require_pool_owner
from pools.actions import record_event
from pools.maintenance.coverage import Drains, Scope
from pools.models import LOCAL, Drain, Pool, PoolEvent, Worker
from pools.models.drains import MAX_REASON
from pools.workers.join import printable
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from users import audit
from users.access import Caller

MAX_NOTICE = timedelta(days=366)


def drain(caller: Caller, scope: Scope, evict: bool = True, reason: str = "", at: datetime | None = None) -> str:
    """Stops giving the scope's workers new jobs, now or from `at`. It replaces the scope's earlier drain.

    With `evict`, the jobs that are running then are also stopped and queued again. Returns the event's message.
    """
    require_may_drain(caller, scope)
    if len(reason) > MAX_REASON:
        raise Refused(f"The reason has {len(reason):,} characters. Shorten it to {MAX_REASON}.")
    now = timezone.now()
    row = Drain(starts_at=at or now, in_force=not at, evict=evict, reason=printable(reason), actor=caller.user.username)
    if at and abs(at - now) > MAX_NOTICE:
        raise Refused(f"{row.time_text} is more than a year {'ahead' if at > now else 'in the past'}. Check the date.")
    if at and at <= now:
        raise Refused(f"{row.time_text} is in the past. Give a later time, or none to drain now.")
    with writing():
        _require_present(scope)
        if isinstance(scope, Worker):
            row.pool, row.worker = scope.pool, scope
            # A pool puts a worker's successor on the same SSH host, which is the thing to be worked on.
            row.host = scope.host if scope.infra not in ("", LOCAL) and not scope.offer else ""
        else:
            row.pool = scope
        replaced = []
        if earlier := own_drain(scope):
            replaced = describe_replaced(earlier, row.evict, row.reason, at)
            if earlier.in_force and not at:
                row.starts_at = earlier.starts_at
            earlier.delete()
        row.save()
        _update_workers(row)
        what = f"will be drained at {row.time_text}" if at else "was drained"
        what += f"{'' if evict else ', letting its jobs finish'}{row.ending}"
        return _record(caller, scope, "drain", " ".join([what, *replaced]))


def own_drain(scope: Scope) -> Drain | None:
    return Drains(Drain.objects.all()).own(scope)


def describe_replaced(earlier: Drain, evict: bool, reason: str, at: datetime | None) -> list[str]:
    """Returns a sentence for each term of a drain that a new one with these terms would undo."""
    undone = {
        f"The reason “{earlier.reason}” no longer applies.": earlier.reason not in ("", reason),
        f"The drain at {earlier.time_text} no longer applies.": not earlier.in_force and at != earlier.starts_at,
        "The drain that was in force is lifted until the new time.": earlier.in_force and at,
        "Running jobs may no longer finish.": evict and not earlier.evict,
    }
    return [sentence for sentence, applies in undone.items() if applies]


def undrain(caller: Caller, scope: Scope) -> str:
    """Lifts or cancels the scope's own drain, and returns the event's message. Narrower and wider drains stay."""
    require_may_drain(caller, scope)
    with writing():
        drains = Drains(Drain.objects.select_related("pool", "worker"))
        own = drains.own(scope)
        wider = [one for one in drains.covering(scope) if one != own]
        if isinstance(scope, Worker):
            wider = [one for one in wider if one.in_force]
        if wider and not own:
            who = "Its owner" if wider[0].pool else "Only an admin"
            how = f"{who} can lift that, with {wider[0].undo_command}"
            raise Conflict(f"{_subject(scope)} comes under the {wider[0]}. {how}.")
        if isinstance(scope, Worker):
            # The drain of an SSH host outlives the worker that it was ordered for.
            if not (own and scope.state == Worker.State.GONE):
                _return_to_service(scope)
        elif not own and (narrower := [one.subject for one in drains.rows if not scope or one.pool_id == scope.id]):
            whole = f"pool {scope} as a whole" if scope else "every pool"
            raise Conflict(f"There is no drain of {whole}. Undrain {listed(narrower)} by name.")
        if own:
            own.delete()
            _update_workers(own)
        if own and not own.in_force:
            what = f"is no longer to be drained at {own.time_text}."
        elif not own and not isinstance(scope, Worker):
            what = "was in service already."
        else:
            still = next((one for one in wider if one.in_force), None)
            what = f"was undrained, but still comes under the {still}." if still else "was put back."
        return _record(caller, scope, "undrain", what)


def workers_in(drain: Drain) -> QuerySet[Worker]:
    """The live workers that the drain covers."""
    workers = Worker.objects.exclude(state=Worker.State.GONE).order_by("id")
    if drain.host:
        return workers.filter(pool=drain.pool_id, host=drain.host)
    if drain.worker_id:
        return workers.filter(id=drain.worker_id)
    return workers.filter(pool=drain.pool_id) if drain.pool_id else workers


def _return_to_service(worker: Worker) -> None:
    """Forgets what, apart from a drain, keeps jobs off the worker."""
    _require_present(worker)
    if worker.removal_requested_at:
        raise Conflict(f"Worker {worker} is being removed.")
    cleared = {"unhealthy": "", "set_aside_until": None, "launch_failures": 0}
    Worker.objects.filter(id=worker.id).update(**cleared, blame="", blamed_at=None, broken=False)
    hookspecs.forget_suspicions(worker)


def require_may_drain(caller: Caller, scope: Scope) -> None:
    if scope is None:
        caller.require_admin("drain or undrain everything")
    else:
        require_pool_owner(caller, scope.pool if isinstance(scope, Worker) else scope)


def _require_present(scope: Scope) -> None:
    if isinstance(scope, Worker) and Worker.objects.filter(id=scope.id, state=Worker.State.GONE).exists():
        raise Conflict(f"Worker {scope} is gone.")
    if isinstance(scope, Pool) and Pool.objects.filter(id=scope.id, removed_at__isnull=False).exists():
        raise Conflict(f"Pool {scope} is down.")


def _update_workers(changed: Drain) -> None:
    drains, changes = Drains(Drain.objects.all()), bulk.Changes()
    for worker in workers_in(changed):
        drains.apply_to(changes.track(worker))
    changes.save()


def _subject(scope: Scope) -> str:
    return f"Worker {scope}" if isinstance(scope, Worker) else f"Pool {scope}" if scope else "Every pool"


def _record(caller: Caller, scope: Scope, verb: str, what: str) -> str:
    message = f"{_subject(scope)} {what}"
    if isinstance(scope, Worker):
        record_event(caller, scope.pool, f"worker.{verb}", message, scope)
    elif scope:
        record_event(caller, scope, f"pool.{verb}", message)
    else:
        pool_ids = Pool.objects.filter(removed_at=None, job_id=None).values_list("id", flat=True)
        bulk.insert([PoolEvent(pool_id=one, actor=caller.user.username, message=message) for one in pool_ids])
        audit.record(caller, f"pool.{verb}", message)
    return message
