"""What the local and the SSH provider have in common: a fixed set of machines, which pools take turns on."""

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

SERVER_PATIENCE = 10  # The web server may be starting too.


def pools_of(workers: Sequence[Worker], told: Pool) -> str:
    """For those who may see the pool that is `told`. They may not see other private workspaces."""
    pools = {worker.pool for worker in workers}
    named = sorted(pool.name for pool in pools if not pool.workspace.private or pool.workspace == told.workspace)
    if not named:
        return "another pool"
    return f"pool {listed(named)}" + ", among others" * (len(named) < len(pools))


def first_fit(alternatives: Sequence[Resources], room: Room) -> Share | None:
    return next(filter(None, (room.offer(need_of(resources)) for resources in alternatives)), None)


def describe_needs(alternatives: Sequence[Resources]) -> str:
    return " or ".join(str(need_of(resources)) for resources in alternatives)


def require_local_server() -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SERVER_PATIENCE
    while True:
        try:
            return opener.open(f"{settings.LOCAL_URL}/api/v1/health", timeout=SERVER_PATIENCE).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() > deadline:
                raise ProviderError(
                    f"The web server does not answer at {settings.LOCAL_URL}: start the scheduler with"
                    " SKYWEB_LOCAL_URL set to where its machine reaches the web server.",
                    str(error),
                ) from None
            time.sleep(0.2)
