"""Sends queued notifications. Each destination gets its own thread, so an unreachable one delays no other.

A notification is marked as delivered only after it is sent. A crash can therefore repeat one, with the same id, but
never lose it.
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
from jobs.notifications import queries
from jobs.states import UNFINISHED
from skyweb import backoff
from skyweb.base.database import writing
from users.encryption import unseal

MAX_DESTINATIONS = 100
TIMEOUT = 10
MAX_RETRY_DELAY = 3600
# With the backoff, this is about a day of retries. The limit is a count and not a deadline, so that a clock jump or
# server downtime cannot use it up.
MAX_TRIES = 36
HISTORY_PERIOD, PRUNE_BATCH = timedelta(days=30), 1000
APPRISE_TYPES = {"failure": "failure", "success": "success", "test": "info"}


class NotificationSender:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_DESTINATIONS, "notifications")
        self.sending: dict[int, tuple[Notification, Future[str]]] = {}  # The deliveries in progress, by destination id.
        self._prune_at: datetime | None = None

    def send_due(self, now: datetime) -> bool:
        """Starts due deliveries and records those that have finished. Returns whether work remains."""
        if not self._prune_at or not now < self._prune_at <= now + timedelta(hours=1):
            self._prune_at = now + timedelta(seconds=1 if _prune(now) == PRUNE_BATCH else 3600)
        due = queries.oldest_due_by_destination(now)
        for destination in Destination.objects.in_bulk(due.keys() - self.sending.keys()).values():
            notification = due[destination.id]
            self.sending[destination.id] = notification, self._threads.submit(send, destination, notification)
        ended = wait([outcome for _, outcome in self.sending.values()], 0.1, FIRST_COMPLETED).done
        for notification, outcome in list(self.sending.values()):
            if outcome in ended:
                _record(notification, outcome.result(), now)
                del self.sending[notification.destination_id]
        return bool(ended or self.sending)


def send(destination: Destination, notification: Notification) -> str:
    """Sends one notification. Returns an error message, or "" on success.

    The message never quotes a library's error, which may contain the destination's secret URL.
    """
    try:
        url, secret = unseal(destination.sealed_address)
        if destination.kind == Destination.WEBHOOK:
            return _send_webhook(url, secret, {"id": str(notification.event_id), **notification.payload})
        return _send_with_apprise(url, notification.payload)
    except InvalidToken:
        return "Its address cannot be decrypted. Set it again, or restore the key."
    except Exception as error:
        return f"It could not be reached ({type(error).__name__})."


def apprise_service(url: str) -> Any:
    """Returns Apprise's service for the URL, or None if Apprise cannot use it."""
    import apprise  # Imported here, because importing it takes a second and tens of megabytes.

    logging.getLogger("apprise").disabled = True  # Apprise logs URLs, which may hold tokens.
    if service := apprise.Apprise.instantiate(url, apprise.AppriseAsset(async_mode=False)):
        service.redirects = False
    return service


def _send_webhook(url: str, secret: str, payload: dict[str, Any]) -> str:
    """Posts the payload, signed as the Standard Webhooks specification describes."""
    import requests

    body, stamp = json.dumps(payload), str(int(time.time()))
    signature = base64.b64encode(hmac.digest(secret.encode(), f"{payload['id']}.{stamp}.{body}".encode(), "sha256"))
    headers = {"Content-Type": "application/json", "webhook-id": payload["id"], "webhook-timestamp": stamp}
    headers["webhook-signature"] = f"v1,{signature.decode()}"
    with requests.post(url, body, headers=headers, timeout=TIMEOUT, allow_redirects=False, stream=True) as reply:
        return "" if 200 <= reply.status_code < 300 else f"It answered with status {reply.status_code}."


def _send_with_apprise(url: str, payload: dict[str, Any]) -> str:
    from apprise import Apprise

    body, notify_type = f"{payload['reason']}\n{payload['url']}".strip(), APPRISE_TYPES.get(payload["event"], "warning")
    sent = Apprise(apprise_service(url)).notify(body, payload["title"], notify_type, body_format="text")
    return "" if sent else "The service could not be reached, or refused the message."


def _prune(now: datetime) -> int:
    """Deletes a batch of old notifications and returns how many.

    The notifications of an unfinished job or array are kept, because without their rows the same event would be
    notified again.
    """
    old = Notification.objects.filter(due_at=None, created_at__lt=now - HISTORY_PERIOD)
    unfinished = Job.objects.filter(status__in=UNFINISHED).values("submission")
    if ids := list(old.exclude(job__submission__in=unfinished).values_list("id", flat=True)[:PRUNE_BATCH]):
        with writing(wake=None):
            Notification.objects.filter(id__in=ids).delete()
    return len(ids)


def _record(notification: Notification, error: str, now: datetime) -> None:
    tries = notification.tries + 1
    again = error and tries < MAX_TRIES
    due_at = now + timedelta(seconds=backoff.delay(notification.tries, limit=MAX_RETRY_DELAY)) if again else None
    with writing(wake=None):
        row = Notification.objects.filter(id=notification.id)
        updated = row.update(tries=tries, error=error, due_at=due_at, delivered_at=None if error else now)
        if updated and error and not again and notification.job_id:
            message = f"Gave up notifying {notification.destination}. {error}"
            Event.objects.create(job_id=notification.job_id, at=now, message=message)
