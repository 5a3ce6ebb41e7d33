"""Looks up which workers are warm for a task, and deletes old records of that. See jobs/models/warmth.py."""

from datetime import datetime, timedelta

from django.db.models import Q

from jobs.models import Warmth
from jobs.scheduler import queries
from pools.models import Worker
from skyweb.base.database import writing

WARM_FOR = timedelta(days=7)


def warm_workers(now: datetime, key: int) -> set[int]:
    return queries.workers_with_warmth(key, since=now - WARM_FOR)


def delete_cold(now: datetime) -> None:
    with writing(wake=None):
        Warmth.objects.filter(Q(used_at__lte=now - WARM_FOR) | Q(worker__state=Worker.State.GONE)).delete()
