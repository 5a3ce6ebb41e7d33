"""Periodic tasks of the leading scheduler. Each has its own thread, so a scheduler pass never waits for them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from django.db import Error
from django.utils import timezone

from jobs.listing import counts
from jobs.log_stores import registry as log_stores
from jobs.log_stores.forwarder import Forwarder
from jobs.notifications.sender import NotificationSender
from jobs.outputs import space, unsaved
from jobs.restore import catch_up
from jobs.retention import prune
from jobs.scheduler import warmth
from jobs.schedules import launcher
from jobs.usage import meter
from skyweb.base.database import reconnecting
from skyweb.base.db import wakeups

logger = logging.getLogger(__name__)
# Seconds between steps while a periodic task has work left, so that others can take the database's write lock.
PAUSE_WHEN_BEHIND = 0.05


class PeriodicTask(NamedTuple):
    name: str
    # Does one batch of work. If it returns True, work remains, and it is called again without waiting for `interval`.
    step: Callable[[], bool | None]
    interval: float = wakeups.POLL_INTERVAL  # Seconds.


def periodic_tasks() -> list[PeriodicTask]:
    sender = NotificationSender()
    return [
        PeriodicTask("schedule launcher", lambda: launcher.launch_due(timezone.now())),
        PeriodicTask("notification sender", lambda: sender.send_due(timezone.now())),
        PeriodicTask("catch-up", lambda: catch_up.finish(timezone.now())),
        PeriodicTask("meter", meter.advance, interval=60),
        PeriodicTask("tally", counts.advance, interval=60),
        PeriodicTask("output sweeper", space.sweep_due, interval=10),
        PeriodicTask("expiry of unsaved outputs", unsaved.expire, interval=10),
        PeriodicTask("expiry of warm workers", lambda: warmth.delete_cold(timezone.now()), interval=3600),
        PeriodicTask("retention", prune.Rounds().step, interval=prune.INTERVAL),
        *(
            PeriodicTask(f"{name} forwarder", Forwarder(name, make).forward)
            for name, make in log_stores.configured().items()
        ),
    ]


def start() -> None:
    for task in periodic_tasks():
        threading.Thread(target=_run_forever, args=[task], name=task.name, daemon=True).start()


def _run_forever(task: PeriodicTask) -> None:
    while True:
        time.sleep(task.interval)
        try:
            while reconnecting(task.step):
                time.sleep(PAUSE_WHEN_BEHIND)
        except (Error, OSError) as error:
            logger.warning("The %s will try again: %s", task.name, str(error).strip())
        except Exception:
            logger.exception("The %s failed", task.name)
