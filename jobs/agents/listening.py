"""Records when the server was able to hear its workers, so that its own outages do not count as their silence."""

from datetime import datetime, timedelta

from django.conf import settings

from jobs.agents import clock
from pools.models import Listening
from skyweb.base.database import writing
from skyweb.base.db import sql


def record_listening(now: datetime, fresh: bool = False) -> None:
    """Records that the server can hear its workers. After a start or a gap, their silence counts afresh."""
    gap = timedelta(seconds=3 * settings.HEARTBEAT)
    with writing(wake=None):
        if ahead := sql.select(Listening, "until > %s", now + gap):
            clock.set_back(ahead[0].until - now, now)
        unbroken = Listening.objects.filter(until__gte=now - gap)
        if fresh or not unbroken.update(until=now):
            Listening.objects.update_or_create(id=1, defaults={"since": now, "until": now})
