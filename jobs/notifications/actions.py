"""Actions that set, test and delete destinations."""

import re
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

from django.db.models import Q, QuerySet
from django.utils import timezone

from jobs.models import Destination
from jobs.notifications import outbox, sender
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, NotFound, Refused
from users import audit
from users.access import Caller, get_workspace, visible_workspaces
from users.encryption import seal

MAX_URL_LENGTH, MIN_SECRET_LENGTH = 4000, 16


def visible_destinations(caller: Caller) -> QuerySet[Destination]:
    usable = Destination.objects.filter(Q(workspace=None) | Q(workspace__in=visible_workspaces(caller)))
    return usable.select_related("workspace").order_by("name")


def set_destination(caller: Caller, name: str, url: str, secret: str = "", workspace: str | None = None) -> Destination:
    """Creates or replaces a destination: a webhook if `secret` is given, otherwise an Apprise URL.

    Notifications that are still waiting are sent to the new address at once.
    """
    caller.require_admin("set destinations")
    name, url, secret = name.strip().lower(), url.strip(), secret.strip()
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", name):
        raise Refused("name: use 1 to 63 letters, digits, `-` and `_`, with a letter first.")
    fields = {"kind": _kind_of(url, secret), "sealed_address": seal([url, secret])}
    with writing(wake=None):
        if Destination.objects.exclude(name=name).count() >= sender.MAX_DESTINATIONS:
            raise Conflict(f"There can be at most {sender.MAX_DESTINATIONS} destinations. Delete one first.")
        only_workspace = get_workspace(caller, workspace) if workspace else None
        destination, _ = Destination.objects.update_or_create(
            name=name, defaults={**fields, "workspace": only_workspace}
        )
        waiting = destination.notifications.exclude(due_at=None)
        if only_workspace:  # The new address must not receive notifications about other workspaces.
            waiting.filter(payload__has_key="workspace").exclude(payload__workspace=only_workspace.name).delete()
        waiting.update(due_at=timezone.now())
        audit.record(
            caller, "destination.set", f"{name}: {destination.kind}, for {only_workspace or 'every workspace'}"
        )
    return destination


def delete_destination(caller: Caller, name: str) -> None:
    with writing(wake=None):
        _find_for_admin(caller, name).delete()
        audit.record(caller, "destination.delete", name)


def send_test(caller: Caller, name: str) -> None:
    with writing(wake=None):
        details = {"title": "A test from skyweb", "reason": f"Sent by {caller.user.username}."}
        outbox.post(
            _find_for_admin(caller, name),
            f"test {uuid.uuid4()}",
            timezone.now(),
            "test",
            outbox.page_path("destinations"),
            **details,
        )


def _find_for_admin(caller: Caller, name: str) -> QuerySet[Destination]:
    caller.require_admin("manage destinations")
    if "\0" not in name and (found := Destination.objects.filter(name=name.strip().lower())):
        return found
    raise NotFound(f"There is no destination named {name!r}. `skyweb destinations` lists them.")


def _kind_of(url: str, secret: str) -> str:
    """Validates the address and returns the destination's kind. No error quotes the URL, which often holds a token."""
    if len(url) > MAX_URL_LENGTH or not url.isprintable():
        raise Refused(f"url: write at most {MAX_URL_LENGTH:,} characters, on one line.")
    if not secret:
        with suppress(ValueError):
            if service := sender.apprise_service(url):
                return str(service.service_name)
        raise Refused("url: Apprise cannot use it. Check it against Apprise's manual, or give a webhook its secret.")
    if not MIN_SECRET_LENGTH <= len(secret) <= 255 or not secret.isprintable():
        raise Refused(f"secret: use {MIN_SECRET_LENGTH} to 255 characters, such as those of `openssl rand -hex 32`.")
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Destination.WEBHOOK
    raise Refused("url: a webhook URL looks like https://HOST/PATH. For an Apprise URL, give no secret.")
