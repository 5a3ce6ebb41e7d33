"""Corrects stored deadlines when the server's clock is set back, so that they do not expire late by that amount."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import F, QuerySet

from jobs.models import Allocation, Job, Notification, Suspicion, Task, UnsavedOutput
from jobs.states import TaskState
from pools.models import Listening, Pool, Worker
from skyweb.protocol import LIVE


def set_back(by: timedelta, now: datetime) -> None:
    """Moves stored times back by `by`. Call it inside a `writing()` transaction.

    Only times after `now` are moved, because an earlier one may have been written after the clock was set back.
    """
    workers, pools = Worker.objects.exclude(state=Worker.State.GONE), Pool.objects.filter(removed_at=None)
    timers: list[tuple[QuerySet[Any], list[str]]] = [
        (workers, ["last_seen", "joined_at", "join_wait_since", "agent_notice_at"]),
        (workers, ["retry_at", "set_aside_until", "blamed_at", "drain_at", "evict_at"]),
        (pools, ["wanted_since"]),
        (Task.objects.filter(state=TaskState.RESTING), ["retry_at"]),
        (Allocation.objects.filter(observed__in=LIVE), ["idle_since", "idle_until"]),
        (Suspicion.objects.filter(worker__in=workers), ["failed_at", "probed_at"]),
        (Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.POOL_SETUP), ["timed_since"]),
        (Notification.objects.all(), ["due_at"]),
        (UnsavedOutput.objects.kept(), ["since"]),
    ]
    for rows, names in timers:
        for name in names:
            rows.filter(**{f"{name}__gt": now}).update(**{name: F(name) - by})
    Listening.objects.update(since=F("since") - by, until=now)
    # `lost_at` is capped at `now`. Moving it back could put it before `last_seen`, which would mean to the scheduler
    # that the lost worker had returned.
    workers.filter(lost_at__gt=now).update(lost_at=now)
    Job.objects.filter(due_at__gt=now).update(due_at=now)  # The next pass recomputes each job's `due_at`.
