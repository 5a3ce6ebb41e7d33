"""Sends the outbox, beside the scheduler. Each destination has a thread, so a dead one holds up only itself.

A notification is marked only after its delivery, so a crash can repeat one, under the same id, but never lose it.
"""

import base64
import hmac
import json
import logging
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import datetime, timedelta
from typing import Any

from cryptography.fernet import InvalidToken

from jobs.models import Destination, Event, Job, Notification
from jobs.states import UNFINISHED
from skyweb.base import backoff
from skyweb.base.database import writing
from skyweb.base.db import sql
from users.encryption import unseal

MAX_DESTINATIONS = 100
TIMEOUT = 10
LONGEST_PAUSE = 3600
MOST_TRIES = 36  # They take a day. The clock is not asked, since it may jump, or the server may be down.
HISTORY_PERIOD, PRUNED_AT_ONCE = timedelta(days=30), 1000
# Without the plus, SQLite would read the whole outbox in the order of its destinations.
FIRST_OF_EACH = "id IN (SELECT MIN(id) FROM jobs_notification WHERE due_at <= %s GROUP BY +destination_id)"
TONES = {"failure": "failure", "success": "success", "test": "info"}


class NotificationSender:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_DESTINATIONS, "notifications")
        self.sending: dict[int, tuple[Notification, Future[str]]] = {}  # By destination.
        self._prune_at: datetime | None = None

    def send_due(self, now: datetime) -> bool:
        """Returns whether there is more to do at once."""
        if not self._prune_at or not now < self._prune_at <= now + timedelta(hours=1):
            self._prune_at = now + timedelta(seconds=1 if _prune(now) == PRUNED_AT_ONCE else 3600)
        due = {one.destination_id: one for one in sql.select(Notification, FIRST_OF_EACH, now)}
        for destination in sql.by_id(Destination, due.keys() - self.sending.keys()).values():
            notification = due[destination.id]
            self.sending[destination.id] = notification, self._threads.submit(send, destination, notification)
        ended = wait([outcome for _, outcome in self.sending.values()], 0.1, FIRST_COMPLETED).done
        for notification, outcome in list(self.sending.values()):
            if outcome in ended:
                _record(notification, outcome.result(), now)
                del self.sending[notification.destination_id]
        return bool(ended or self.sending)


def send(destination: Destination, notification: Notification) -> str:
    """Gives what went wrong, or nothing. It never quotes a library's error, which may hold the URL."""
    try:
        url, secret = unseal(destination.sealed_address)
        if destination.kind == Destination.WEBHOOK:
            return _post(url, secret, {"id": str(notification.event_id), **notification.payload})
        return _tell(url, notification.payload)
    except InvalidToken:
        return "Its address cannot be decrypted. Set it again, or restore the key."
    except Exception as error:
        return f"It could not be reached ({type(error).__name__})."


def apprise_service(url: str) -> Any:
    """None if Apprise cannot use the URL."""
    import apprise  # It takes a second and tens of megabytes.

    logging.getLogger("apprise").disabled = True  # It logs URLs.
    if service := apprise.Apprise.instantiate(url, apprise.AppriseAsset(async_mode=False)):
        service.redirects = False
    return service


def _post(url: str, secret: str, payload: dict[str, Any]) -> str:
    """Signed as Standard Webhooks specifies."""
    import requests

    body, stamp = json.dumps(payload), str(int(time.time()))
    signature = base64.b64encode(hmac.digest(secret.encode(), f"{payload['id']}.{stamp}.{body}".encode(), "sha256"))
    headers = {"Content-Type": "application/json", "webhook-id": payload["id"], "webhook-timestamp": stamp}
    headers["webhook-signature"] = f"v1,{signature.decode()}"
    with requests.post(url, body, headers=headers, timeout=TIMEOUT, allow_redirects=False, stream=True) as reply:
        return "" if 200 <= reply.status_code < 300 else f"It answered with status {reply.status_code}."


def _tell(url: str, payload: dict[str, Any]) -> str:
    from apprise import Apprise

    body, tone = f"{payload['reason']}\n{payload['url']}".strip(), TONES.get(payload["event"], "warning")
    sent = Apprise(apprise_service(url)).notify(body, payload["title"], tone, body_format="text")
    return "" if sent else "The service could not be reached, or refused the message."


def _prune(now: datetime) -> int:
    """Those of a job or an array that has not ended stay, because they keep it from telling the same again."""
    old = Notification.objects.filter(due_at=None, created_at__lt=now - HISTORY_PERIOD)
    unended = Job.objects.filter(status__in=UNFINISHED).values("submission")
    if ids := list(old.exclude(job__submission__in=unended).values_list("id", flat=True)[:PRUNED_AT_ONCE]):
        with writing(wake=None):
            Notification.objects.filter(id__in=ids).delete()
    return len(ids)


def _record(notification: Notification, error: str, now: datetime) -> None:
    tries = notification.tries + 1
    again = error and tries < MOST_TRIES
    due_at = now + timedelta(seconds=backoff.delay(notification.tries, limit=LONGEST_PAUSE)) if again else None
    with writing(wake=None):
        row = Notification.objects.filter(id=notification.id)
        kept = row.update(tries=tries, error=error, due_at=due_at, delivered_at=None if error else now)
        if kept and error and not again and notification.job_id:
            message = f"Gave up notifying {notification.destination}. {error}"
            Event.objects.create(job_id=notification.job_id, at=now, message=message)
