"""Loads the configured log stores, and reports how far behind each one is."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from pydantic import ValidationError

from jobs.logs import files as log_files
from jobs.models import Allocation, Forwarding
from skyweb.base import plugins
from users.access import Caller

if TYPE_CHECKING:
    from jobs.log_stores.base import LogStore

# A store's `waiting_bytes` counts at most this many of the logs that its forwarder has not started on.
MAX_MEASURED_LOGS = 10_000


@dataclass(frozen=True)
class LogStoreStatus:
    name: str
    waiting_bytes: int
    behind_since: datetime | None
    sent_at: datetime | None
    error: str  # The most recent error. The store may have recovered since.
    error_at: datetime | None
    refused_lines: int


def configured() -> dict[str, Callable[[], "LogStore"]]:
    """Returns a factory for each configured store, by name. Raises ImproperlyConfigured for bad settings."""
    return {name: _factory(name) for name in settings.LOG_STORES}


def unsent_jobs() -> set[int]:
    """Returns the ids of the jobs whose logs have not been fully sent to every store."""
    nodes = Allocation.objects.filter(purpose=Allocation.Purpose.NODE)
    job_ids: set[int] = set()
    for row in Forwarding.objects.filter(store__in=settings.LOG_STORES):
        job_ids.update(nodes.filter(id__gt=row.last_allocation).values_list("job", flat=True))
        # Unlike `id__in`, `in_bulk` splits a long list to stay under SQLite's limit on parameters.
        open_nodes = nodes.only("job").in_bulk(list(map(int, row.open_logs))).values()
        job_ids.update(node.job_id for node in open_nodes if node.job_id)
    return job_ids


def statuses(caller: Caller) -> list[LogStoreStatus]:
    caller.require_admin("see the log stores")
    rows, found = Forwarding.objects.in_bulk(settings.LOG_STORES), []
    for name in settings.LOG_STORES:
        if not (row := rows.get(name)):
            why = "The scheduler has not started with this store. Give it the same settings, and restart it."
            found.append(LogStoreStatus(name, 0, None, None, why, None, 0))
            continue
        later = Allocation.objects.filter(purpose=Allocation.Purpose.NODE, id__gt=row.last_allocation)
        offsets = (
            dict.fromkeys(later.order_by("id").values_list("id", flat=True)[:MAX_MEASURED_LOGS], 0) | row.open_logs
        )
        waiting = sum(max(0, log_files.size_of(int(key)) - offset) for key, offset in offsets.items())
        found.append(
            LogStoreStatus(name, waiting, row.behind_since, row.sent_at, row.error, row.error_at, row.refused_lines)
        )
    return found


def _factory(name: str) -> Callable[[], "LogStore"]:
    try:
        store = plugins.load("log store", name)
    except plugins.PluginError as error:
        raise ImproperlyConfigured(f"SKYWEB_LOG_STORES: {error}") from None
    parts = store.library.split(".") if store.library else []
    # Check each parent package first, because `find_spec` raises if a parent is missing.
    if not all(find_spec(".".join(parts[: end + 1])) for end in range(len(parts))):
        raise ImproperlyConfigured(
            f"SKYWEB_LOG_STORES: {name} needs an extra. In skyweb's clone: `pip install '.[{name}]'`."
        )
    prefix = f"SKYWEB_LOGS_{name.upper()}_"
    others = tuple(f"SKYWEB_LOGS_{other.upper()}_" for other in settings.LOG_STORES if other.startswith(f"{name}_"))
    own = (key for key in os.environ if key.startswith(prefix) and not key.startswith(others))
    given = {key.removeprefix(prefix).lower(): os.environ[key].strip() for key in own}
    try:
        return partial(store, store.declared.model_validate({key: text for key, text in given.items() if text}))
    except ValidationError as error:
        # Report the variable's name and the rule that it breaks, but never its value, which may be a secret.
        problems = (
            f"{prefix}{str(*one['loc'][:1]).upper()}: {one['msg'].removeprefix('Value error, ')}."
            for one in error.errors()
        )
        known = ", ".join(map(str.upper, store.declared.model_fields))
        raise ImproperlyConfigured(f"{' '.join(problems)} The options of log store {name} are {known}.") from None
