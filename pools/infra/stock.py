"""Fetches each infra's stock, and caches it in the infra's row so that routing never waits for a provider."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta

from django.utils import timezone

from pools.models import Infra
from pools.providers.base import Provider, ProviderError, Stock
from pools.providers.registry import provider_of
from pools.workers.join import printable
from skyweb.base.database import writing
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Refused
from skyweb.spec.values import split_infra

logger = logging.getLogger(__name__)
FRESH_FOR = timedelta(seconds=10)
REFRESH_TIMEOUT = 5
# At most two stock refreshes and two `skyweb infra check` requests may wait for providers at once, because the web
# process has few threads. Checks are slow, so they have their own limit.
_refresh_slots, _check_slots = threading.Semaphore(2), threading.Semaphore(2)
_threads = ThreadPoolExecutor(8, "stock")
# The `fetch` calls whose results are not yet stored, by infra name, so that a slow provider is not called twice at
# once.
_pending: dict[str, Future[list[Stock] | str]] = {}


@contextmanager
def wrap_errors(provider: Provider) -> Iterator[None]:
    """Turns an unexpected exception into a ProviderError. The original text may hold a secret, so it is only logged."""
    try:
        yield
    except (ProviderError, Refused):
        raise
    except Exception as error:
        logger.exception("A call to %s failed.", provider.infra)
        raise ProviderError(
            f"A call to {provider.infra} failed with {type(error).__name__}; see the server's log."
        ) from None


@contextmanager
def check_slot() -> Iterator[None]:
    if not _check_slots.acquire(blocking=False):
        raise Conflict("Other checks are still waiting for their answers. Try again in a moment.")
    try:
        yield
    finally:
        _check_slots.release()


def fetch(provider: Provider) -> list[Stock] | str:
    """Returns the provider's stock, or an error message."""
    try:
        with wrap_errors(provider):
            return provider.take_stock()
    except (ProviderError, Refused) as error:
        return printable(str(error), 1000)


def record(infra: str, fetched: list[Stock] | str) -> None:
    """Stores the result of `fetch`. After an error, the previous stock is kept."""
    if isinstance(fetched, str):
        fields: dict[str, object] = {"stock_error": fetched}
    else:
        fields = {"stock": [to_json(one) for one in fetched], "stock_at": timezone.now(), "stock_error": ""}
    with writing(wake=None):
        Infra.objects.filter(name=split_infra(infra).name).update(**fields)


def refresh(rows: Iterable[Infra]) -> None:
    """Fetches and stores the stock of each elastic infra in `rows` whose stock is older than FRESH_FOR.

    Waits up to REFRESH_TIMEOUT seconds. Does nothing if two other refreshes are already in progress.
    """
    stale = [row for row in rows if not row.stock_at or row.stock_at < timezone.now() - FRESH_FOR]
    if not _refresh_slots.acquire(blocking=False):
        return
    try:
        calls = {}
        for row in stale:
            try:
                provider = provider_of(row)
            except Refused as error:
                record(str(row), str(error))
                continue
            if provider.elastic:
                calls[str(row)] = _pending[str(row)] = _pending.get(str(row)) or _threads.submit(fetch, provider)
        wait(calls.values(), REFRESH_TIMEOUT)
        for infra, call in calls.items():
            if done := call.done():
                _pending.pop(infra, None)
            record(infra, call.result() if done else f"It has not answered within {REFRESH_TIMEOUT} s.")
    finally:
        _refresh_slots.release()
