"""Keeps stored timers true when the server's clock is set back. Left alone, each would wait for it to catch up."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import F, QuerySet

from jobs.models import Allocation, Job, Notification, Task
from jobs.states import TaskState
from pools.models import Listening, Pool, PoolVersion, Worker
from skyweb.protocol import LIVE


def set_back(by: timedelta, now: datetime) -> None:
    """Call it inside `writing`. A time that is not in the future may have been written since the jump, so it stays."""
    workers, pools = Worker.objects.exclude(state=Worker.State.GONE), Pool.objects.filter(removed_at=None)
    timers: list[tuple[QuerySet[Any], list[str]]] = [
        (workers, ["last_seen", "joined_at", "retry_at", "set_aside_until", "drain_at", "evict_at"]),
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
    workers.filter(lost_at__gt=now).update(lost_at=now)  # Not shifted, or it could fall before `last_seen`.
    Job.objects.filter(due_at__gt=now).update(due_at=now)  # The pass sets each job's timer anew.
