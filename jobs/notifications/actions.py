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

MAX_URL, SHORTEST_SECRET = 4000, 16


def visible_destinations(caller: Caller) -> QuerySet[Destination]:
    usable = Destination.objects.filter(Q(workspace=None) | Q(workspace__in=visible_workspaces(caller)))
    return usable.select_related("workspace").order_by("name")


def set_destination(caller: Caller, name: str, url: str, secret: str = "", workspace: str | None = None) -> Destination:
    """With a secret it is a webhook; without one, an Apprise URL. What waits to be sent goes to the new address."""
    caller.require_admin("set destinations")
    name, url, secret = name.strip().lower(), url.strip(), secret.strip()
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", name):
        raise Refused("name: use 1 to 63 letters, digits, `-` and `_`, with a letter first.")
    fields = {"kind": _kind(url, secret), "sealed_address": seal([url, secret])}
    with writing(wake=None):
        if Destination.objects.exclude(name=name).count() >= sender.MAX_DESTINATIONS:
            raise Conflict(f"There may be {sender.MAX_DESTINATIONS} destinations. Delete one first.")
        home = get_workspace(caller, workspace) if workspace else None
        destination, _ = Destination.objects.update_or_create(name=name, defaults={**fields, "workspace": home})
        waiting = destination.notifications.exclude(due_at=None)
        if home:  # Its readers are not to hear of other workspaces.
            waiting.filter(payload__has_key="workspace").exclude(payload__workspace=home.name).delete()
        waiting.update(due_at=timezone.now())
        audit.record(caller, "destination.set", f"{name}: {destination.kind}, for {home or 'every workspace'}")
    return destination


def delete_destination(caller: Caller, name: str) -> None:
    with writing(wake=None):
        _managed(caller, name).delete()
        audit.record(caller, "destination.delete", name)


def send_test(caller: Caller, name: str) -> None:
    with writing(wake=None):
        words = {"title": "A test from skyweb", "reason": f"Sent by {caller.user.username}."}
        outbox.post(
            _managed(caller, name),
            f"test {uuid.uuid4()}",
            timezone.now(),
            "test",
            outbox.page_path("destinations"),
            **words,
        )


def _managed(caller: Caller, name: str) -> QuerySet[Destination]:
    caller.require_admin("manage destinations")
    if "\0" not in name and (found := Destination.objects.filter(name=name.strip().lower())):
        return found
    raise NotFound(f"There is no destination named {name!r}. `skyweb destinations` lists them.")


def _kind(url: str, secret: str) -> str:
    """No refusal quotes the URL: it often holds a token."""
    if len(url) > MAX_URL or not url.isprintable():
        raise Refused(f"url: write at most {MAX_URL:,} characters, on one line.")
    if not secret:
        with suppress(ValueError):
            if service := sender.apprise_service(url):
                return str(service.service_name)
        raise Refused("url: Apprise cannot use it. Check it against Apprise's manual, or give a webhook its secret.")
    if not SHORTEST_SECRET <= len(secret) <= 255 or not secret.isprintable():
        raise Refused(f"secret: use {SHORTEST_SECRET} to 255 characters, such as those of `openssl rand -hex 32`.")
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Destination.WEBHOOK
    raise Refused("url: a webhook's looks like https://HOST/PATH. For an Apprise URL, give no secret.")
