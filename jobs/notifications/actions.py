"""Actions that add, change, test and delete destinations."""

import re
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

from cryptography.fernet import InvalidToken
from django.db.models import Q, QuerySet
from django.utils import timezone

from jobs.models import Destination
from jobs.notifications import outbox, sender
from pools.models import Pool
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, NotFound, Refused
from skyweb.base.wording import listed
from users import audit
from users.access import Caller, get_workspace, visible_workspaces
from users.encryption import seal, unseal
from users.hookspecs import schedules_using

MAX_URL_LENGTH, MIN_SECRET_LENGTH = 4000, 16


def visible_destinations(caller: Caller) -> QuerySet[Destination]:
    usable = Destination.objects.filter(Q(workspace=None) | Q(workspace__in=visible_workspaces(caller)))
    return usable.select_related("workspace").order_by("name")


def get_destination(caller: Caller, name: str) -> Destination:
    return _find_for_admin(caller, name).get()


def set_destination(
    caller: Caller,
    name: str,
    url: str = "",
    secret: str = "",
    workspace: str | None = None,
    all_workspaces: bool = False,
    only_if_new: bool = False,
) -> Destination:
    """Creates a destination, or changes what is given of one. It is a webhook if it has a secret.

    A webhook keeps its secret unless `url` is an Apprise URL. Waiting notifications go to the new address at once.
    """
    caller.require_admin("set destinations")
    name, url, secret = name.strip().lower(), url.strip(), secret.strip()
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", name):
        raise Refused("name: use 1 to 63 letters, digits, `-` and `_`, with a letter first.")
    if all_workspaces and workspace is not None:
        raise Refused("Name one workspace or ask for all workspaces, not both.")
    is_apprise = not secret and _apprise_kind(url)  # The first call imports Apprise, too slowly for a transaction.
    with writing(wake=None):
        if Destination.objects.exclude(name=name).count() >= sender.MAX_DESTINATIONS:
            raise Conflict(f"There can be at most {sender.MAX_DESTINATIONS} destinations. Delete one first.")
        destination = Destination.objects.filter(name=name).first() or Destination(name=name)
        if destination.pk and only_if_new:
            raise Conflict("name: a destination has this name already. Edit that one, or choose another name.")
        if destination.pk and bool(url) != bool(secret) and not is_apprise:
            old_url, old_secret = _address_of(destination)
            url, secret = url or old_url, secret or old_secret
        if url or not destination.pk:
            destination.kind, destination.sealed_address = _kind_of(url, secret), seal([url, secret])
        if all_workspaces or workspace is not None:
            destination.workspace = None if all_workspaces else get_workspace(caller, workspace or "")
        destination.save()
        waiting = destination.notifications.exclude(due_at=None)
        if only := destination.workspace:  # The new address must not receive notifications about other workspaces.
            waiting.filter(payload__has_key="workspace").exclude(payload__workspace=only.name).delete()
        waiting.update(due_at=timezone.now())
        audit.record(caller, "destination.set", f"{name}: {destination.kind}, for {only or 'every workspace'}")
    return destination


def deletion_losses(caller: Caller, destination: Destination) -> list[str]:
    pools = Pool.objects.filter(removed_at=None, job_id=None).exclude(version=None).select_related("version")
    names = [
        pool.name for pool in pools.order_by("name") if pool.version and destination.name in pool.version.spec.notify
    ]
    return [
        "Its address is lost, and so are the notifications that wait for it.",
        "Running jobs no longer notify it, and new jobs that name it are refused.",
        *schedules_using(caller, "destination", destination.name, destination.workspace),
        *[f"It no longer hears of broken workers in these pools: {listed(names)}."] * bool(names),
    ]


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
    if not url:
        raise Refused("url: a new destination needs one.")
    if not secret:
        if kind := _apprise_kind(url):
            return kind
        raise Refused("url: Apprise cannot use it. Check it against Apprise's manual, or give a webhook its secret.")
    if not MIN_SECRET_LENGTH <= len(secret) <= 255 or not secret.isprintable():
        raise Refused(f"secret: use {MIN_SECRET_LENGTH} to 255 characters, such as those of `openssl rand -hex 32`.")
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return Destination.WEBHOOK
    raise Refused("url: a webhook URL looks like https://HOST/PATH. For an Apprise URL, give no secret.")


def _apprise_kind(url: str) -> str | None:
    with suppress(ValueError):
        if url and len(url) <= MAX_URL_LENGTH and url.isprintable() and (service := sender.apprise_service(url)):
            return str(service.service_name)
    return None


def _address_of(destination: Destination) -> list[str]:
    try:
        return unseal(destination.sealed_address)
    except InvalidToken:
        raise Conflict(
            "Its address cannot be decrypted. Give both the URL and the secret, or restore the key."
        ) from None
