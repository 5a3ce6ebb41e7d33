"""Code shared by the local and SSH providers, whose pools compete for a fixed set of machines."""

import http.client
import time
import urllib.request
from collections.abc import Sequence

from django.conf import settings

from pools.capacity import Room, Share, need_of
from pools.models import Pool, Worker
from pools.providers.base import ProviderError
from skyweb.base.wording import listed
from skyweb.spec.values import Resources

SERVER_START_TIMEOUT = 10  # Seconds to wait for the web server, which may be starting along with the scheduler.


def describe_pools(workers: Sequence[Worker], reader: Pool) -> str:
    """Names the workers' pools in a message for users of the pool `reader`, hiding other private workspaces' pools."""
    pools = {worker.pool for worker in workers}
    visible = sorted(pool.name for pool in pools if not pool.workspace.private or pool.workspace == reader.workspace)
    if not visible:
        return "another pool"
    return f"pool {listed(visible)}" + ", among others" * (len(visible) < len(pools))


def first_fit(alternatives: Sequence[Resources], room: Room) -> Share | None:
    """Finds the first of `alternatives` that fits in `room`, and returns the share that it would take, or None."""
    return next(filter(None, (room.offer(need_of(resources)) for resources in alternatives)), None)


def describe_needs(alternatives: Sequence[Resources]) -> str:
    return " or ".join(str(need_of(resources)) for resources in alternatives)


def require_local_server() -> None:
    """Raises ProviderError if the web server does not answer at SKYWEB_LOCAL_URL."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SERVER_START_TIMEOUT
    while True:
        try:
            return opener.open(f"{settings.LOCAL_URL}/api/v1/health", timeout=SERVER_START_TIMEOUT).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() > deadline:
                raise ProviderError(
                    f"The web server does not answer at {settings.LOCAL_URL}: start the scheduler with"
                    " SKYWEB_LOCAL_URL set to the web server's address as seen from the scheduler's machine.",
                    str(error),
                ) from None
            time.sleep(0.2)
