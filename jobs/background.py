"""What the leading scheduler's process does beside its passes, each on a thread that no pass waits for."""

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
from jobs.notifications import sender as notifications_sender
from jobs.restore import catch_up
from jobs.retention import prune
from jobs.schedules import launcher
from jobs.usage import meter
from skyweb.base.database import reconnecting
from skyweb.base.db import wakeups

logger = logging.getLogger(__name__)
PAUSE_WHEN_BEHIND = 0.05  # For other writers.


class Chore(NamedTuple):
    name: str
    step: Callable[[], bool | None]  # Returns whether more is left to do at once.
    every: float = wakeups.SWEEP


def chores() -> list[Chore]:
    sender = notifications_sender.Courier()
    return [
        Chore("timekeeper", lambda: launcher.look(timezone.now())),
        Chore("courier", lambda: sender.look(timezone.now())),
        Chore("catch-up", lambda: catch_up.finish(timezone.now())),
        Chore("meter", meter.advance, every=60),
        Chore("tally", counts.advance, every=60),
        Chore("retention", prune.Rounds().step, every=prune.INTERVAL),
        *(Chore(f"{name} forwarder", Forwarder(name, make).look) for name, make in log_stores.configured().items()),
    ]


def start() -> None:
    for chore in chores():
        threading.Thread(target=_forever, args=[chore], name=chore.name, daemon=True).start()


def _forever(chore: Chore) -> None:
    while True:
        time.sleep(chore.every)
        try:
            while reconnecting(chore.step):
                time.sleep(PAUSE_WHEN_BEHIND)
        except (Error, OSError) as error:
            logger.warning("The %s will try again: %s", chore.name, str(error).strip())
        except Exception:
            logger.exception("The %s failed", chore.name)
