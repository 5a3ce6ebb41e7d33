"""Records when the server could receive heartbeats, so that its own outages do not make workers count as lost."""

from datetime import datetime, timedelta

from django.conf import settings

from jobs.agents import clock, queries
from pools.models import Listening
from skyweb.base.database import writing
from skyweb.protocol import MAX_MISSED_HEARTBEATS


def record_listening(now: datetime, fresh: bool = False) -> None:
    """Records in the `Listening` row that the server could receive heartbeats until `now`. Call it once a heartbeat.

    A new period begins if the last call was over MAX_MISSED_HEARTBEATS heartbeats ago, or with `fresh` (the process has
    just started). That restarts every worker's heartbeat timeout. If the stored period ends that far in the future, the
    system clock was set back, so stored deadlines are corrected.
    """
    max_gap = timedelta(seconds=MAX_MISSED_HEARTBEATS * settings.HEARTBEAT)
    with writing(wake=None):
        if ahead := queries.listening_beyond(now + max_gap):
            clock.set_back(ahead.until - now, now)
        unbroken = Listening.objects.filter(until__gte=now - max_gap)
        if fresh or not unbroken.update(until=now):
            Listening.objects.update_or_create(id=1, defaults={"since": now, "until": now})
