"""Corrects stored deadlines when the server's clock is set back. Otherwise each would fire late, by the jump."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import F, QuerySet

from jobs.models import Allocation, Job, Notification, Task
from jobs.states import TaskState
from pools.models import Listening, Pool, PoolVersion, Worker
from skyweb.protocol import LIVE


def set_back(by: timedelta, now: datetime) -> None:
    """Moves stored times back by `by`. Call it inside `writing`.

    Only times in the future are moved, because an earlier time may have been written after the jump.
    """
    workers, pools = Worker.objects.exclude(state=Worker.State.GONE), Pool.objects.filter(removed_at=None)
    timers: list[tuple[QuerySet[Any], list[str]]] = [
        (workers, ["last_seen", "joined_at", "join_wait_since", "agent_notice_at"]),
        (workers, ["retry_at", "set_aside_until", "drain_at", "evict_at"]),
        (pools, ["wanted_since"]),
        (PoolVersion.objects.filter(id__in=pools.values("version")), ["created_at"]),
        (Task.objects.filter(state=TaskState.RESTING), ["retry_at"]),
        (Allocation.objects.filter(observed__in=LIVE), ["idle_since", "idle_until"]),
        (Notification.objects.all(), ["due_at"]),
    ]
    for rows, names in timers:
        for name in names:
            rows.filter(**{f"{name}__gt": now}).update(**{name: F(name) - by})
    Listening.objects.update(since=F("since") - by, until=now)
    # `lost_at` is not shifted: if it fell before `last_seen`, the scheduler would think that the worker had returned.
    workers.filter(lost_at__gt=now).update(lost_at=now)
    Job.objects.filter(due_at__gt=now).update(due_at=now)  # The next pass recomputes each job's `due_at`.
