"""Waits for a pool's workers to be ready on its version."""

import math
import time
from collections.abc import Callable

from skyweb.client import replies
from skyweb.client.connection import Connection, Retries
from skyweb.client.errors import ClientError

POLL_SECONDS = 1


def wait(
    connection: Connection,
    path: str,
    version: int | None,
    timeout: float | None,
    on_progress: Callable[[replies.Pool], None] | None,
) -> replies.Pool:
    """See `Client.wait_for_pool`."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    retries, pool = Retries(connection, math.inf), None
    while True:
        try:
            pool = connection.call("GET", path)
        except ClientError as error:
            if time.monotonic() < deadline:
                retries.pause_or_raise(error)
                continue
            if pool:
                return pool
            raise
        retries.succeeded()
        version = version or pool["version"]
        if not pool.get("rollout"):
            why = "is being brought down" if pool["status"] == "SHUTTING_DOWN" else "has no rollout to wait for"
            raise ClientError(f"Pool {pool['name']} {why}.")
        if pool["version"] != version:
            raise ClientError(
                f"Pool {pool['name']} was changed to version {pool['version']} before {version} was done."
            )
        if on_progress:
            on_progress(pool)
        if pool["rollout"]["status"] != "IN_PROGRESS" or time.monotonic() >= deadline:
            return pool
        time.sleep(max(0, min(POLL_SECONDS, deadline - time.monotonic())))
