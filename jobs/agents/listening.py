"""Records when the server was able to hear its workers, so that its own outages do not count as their silence."""

from datetime import datetime, timedelta

from django.conf import settings

from jobs.agents import clock, queries
from pools.models import Listening
from skyweb.base.database import writing
from skyweb.protocol import MAX_MISSED_HEARTBEATS


def record_listening(now: datetime, fresh: bool = False) -> None:
    """Extends the `Listening` period to `now`. Call it once a heartbeat.

    After a gap, or with `fresh` when the process has just started, a new period begins, and every worker's
    timeout restarts with it. A period that ends in the future shows that the system clock was set back.
    """
    max_gap = timedelta(seconds=MAX_MISSED_HEARTBEATS * settings.HEARTBEAT)
    with writing(wake=None):
        if ahead := queries.listening_beyond(now + max_gap):
            clock.set_back(ahead.until - now, now)
        unbroken = Listening.objects.filter(until__gte=now - max_gap)
        if fresh or not unbroken.update(until=now):
            Listening.objects.update_or_create(id=1, defaults={"since": now, "until": now})
