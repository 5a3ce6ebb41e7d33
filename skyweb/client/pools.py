"""The methods of `Client` for pools, workers and drains."""

import math
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from skyweb import backoff
from skyweb.client import replies, rollouts
from skyweb.client.base import BaseClient, without_none
from skyweb.client.connection import Retries
from skyweb.client.errors import ClientError
from skyweb.client.replies import LogChunk, StatusUpdate
from skyweb.client.task_file import TaskFile

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides


class PoolMethods(BaseClient):
    def pools(self) -> list[replies.Pool]:
        return self.read_all("/pools")["pools"]

    def pool(self, name: str) -> replies.Pool:
        return self._read(_pool_path(name))

    def apply_pool(
        self,
        name: str,
        task: TaskFile | str | Path,
        overrides: "Overrides | None" = None,
        *,
        workers: int | None = None,
        mode: Literal["rolling", "blue_green"] | None = None,
        workspace: str | None = None,
    ) -> replies.AppliedPool:
        """Create or update a pool from its file. This does not wait: jobs can be submitted while workers start."""
        body = self.prepare(task, overrides, as_pool=True) | {"command": None, "git_commit": None}
        body |= {"workers": workers, "mode": mode, "workspace": workspace}
        return self.request("PUT", _pool_path(name), without_none(body))

    def resize_pool(self, name: str, workers: int) -> replies.AppliedPool:
        return self.request("PUT", _pool_path(name), {"workers": workers})

    def rollback_pool(self, name: str, *, to: int | None = None) -> replies.AppliedPool:
        """Go back to version `to`, or else to the last version that served. This does not wait."""
        return self.request("POST", f"{_pool_path(name)}/rollback", without_none({"to": to}))

    def wait_for_pool(
        self,
        name: str,
        *,
        version: int | None = None,
        timeout: float | None = None,
        on_progress: Callable[[replies.Pool], None] | None = None,
    ) -> replies.Pool:
        """Wait until the pool's `rollout` is DONE or FAILED. On a timeout, it is still IN_PROGRESS.

        Raises ClientError if the pool leaves `version`, which by default is the one that it has now.
        """
        return rollouts.wait(self._connection, _pool_path(name), version, timeout, on_progress)

    def create_pool(self, name: str, *, workspace: str | None = None) -> replies.Pool:
        """Create an empty pool, which machines join by hand: see `create_join_token`."""
        return self.request("POST", "/pools", {"name": name, "workspace": workspace})

    def down_pool(
        self, name: str, *, force: bool = False, purge: bool = False, discard_unsaved: bool = False
    ) -> replies.Pool:
        """Start removing a pool. `force` ends its jobs, and `purge` does not wait for machines to be cleaned up.

        It is refused while a worker holds an output that is not saved yet, unless `discard_unsaved` gives that up.
        """
        return self.request(
            "DELETE", _pool_path(name), force=force, purge=purge, discard_unsaved=discard_unsaved or None
        )

    def set_health_check(self, pool: str, script: str, *, interval: float | None = None) -> replies.Pool:
        """Set the script that each worker runs every `interval` seconds. An empty script removes the check.

        Without `interval`, the pool keeps the one that it has.
        """
        body = {"script": script} | ({} if interval is None else {"interval": interval})
        return self.request("PUT", f"{_pool_path(pool)}/health-check", body)

    def set_shared_paths(self, pool: str, paths: list[str]) -> replies.Pool:
        """Replace the paths that are open to the pool's jobs. Each is PATH or PATH:ro. Only an admin may."""
        return self.request("PUT", f"{_pool_path(pool)}/shared-paths", {"paths": paths})

    def pool_events(self, pool: str, *, worker: str | None = None, limit: int | None = None) -> list[replies.PoolEvent]:
        """List the pool's newest `limit` events, newest first. With `limit=None`, list them all."""
        return self.read_all(f"{_pool_path(pool)}/events", limit=limit, worker=worker)["events"]

    def create_join_token(self, pool: str, *, expires_in: float | None = None) -> replies.JoinToken:
        """Create a join token, and return it with the shell command that joins a machine to the pool."""
        return self.request("POST", f"{_pool_path(pool)}/tokens", without_none({"expires_in": expires_in}))

    def worker_logs(
        self, pool: str, worker: str, *, follow: bool = False, tail: int | None = None
    ) -> Iterator[LogChunk | StatusUpdate]:
        """Yield the output of the pool's setup on one worker. Following ends when the worker is ready or failed."""
        return self._log(f"{_pool_path(pool, worker)}/logs", follow, tail=tail)

    def drain_worker(
        self, pool: str, worker: str, *, evict: bool = True, reason: str = "", at: datetime | str | None = None
    ) -> replies.Pool:
        """Give the worker no new jobs, now or from `at`: a time as for `--at`, which is local by default."""
        return self.request("POST", f"{_pool_path(pool, worker)}/drain", _drain_body(evict, reason, at))

    def drain_pool(
        self, pool: str, *, evict: bool = True, reason: str = "", at: datetime | str | None = None
    ) -> replies.Pool:
        return self.request("POST", f"{_pool_path(pool)}/drain", _drain_body(evict, reason, at))

    def drain_all(
        self, *, evict: bool = True, reason: str = "", at: datetime | str | None = None
    ) -> replies.DrainStatus:
        """Drain every pool, including those that are created later. Admins only."""
        return self.request("POST", "/drain", _drain_body(evict, reason, at))

    def undrain_worker(self, pool: str, worker: str) -> replies.Pool:
        return self.request("POST", f"{_pool_path(pool, worker)}/undrain")

    def undrain_pool(self, pool: str) -> replies.Pool:
        return self.request("POST", f"{_pool_path(pool)}/undrain")

    def undrain_all(self) -> replies.DrainStatus:
        return self.request("POST", "/undrain")

    def wait_until_drained(
        self, pool: str | None = None, worker: str | None = None, *, timeout: float | None = None
    ) -> replies.DrainStatus:
        """Wait until a worker, a pool or everything is safe to reboot. On a timeout, `safe` is false.

        It tells `on_notice` what it waits for, retries through outages, and raises ClientError if there is no drain.
        """
        names = [pool or "", worker] if worker is not None else [pool] if pool is not None else []
        path = f"{_pool_path(*names)}/drain" if names else "/drain"
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        retries, pauses = Retries(self._connection, math.inf), backoff.delays(first=0.1, limit=1)
        reply: replies.DrainStatus = {"drain": None, "safe": False, "waiting_for": []}
        told = set[str]()
        while True:
            try:
                reply = self._connection.call("GET", path)
            except ClientError as error:
                retries.pause_or_raise(error)
            else:
                retries.succeeded()
                if not reply["drain"] and not reply["safe"]:
                    raise ClientError("There is no drain to wait for: it was lifted, or its worker was replaced.")
                for line in reply["waiting_for"]:
                    if line not in told:
                        self._connection.notify(line)
                told = set(reply["waiting_for"])
            if reply["safe"] or (time.monotonic() >= deadline and self._connection.was_reached):
                return reply
            time.sleep(max(0, min(next(pauses), deadline - time.monotonic())))

    def remove_worker(self, pool: str, worker: str, *, discard_unsaved: bool = False) -> replies.Pool:
        return self.request("DELETE", _pool_path(pool, worker), discard_unsaved=discard_unsaved or None)

    def pool_losses(self, pool: str, worker: str | None = None) -> list[str]:
        """Say what would be lost if the pool, or this worker of it, were removed. It changes nothing."""
        path = _pool_path(pool) if worker is None else _pool_path(pool, worker)
        return self._read(f"{path}/losses")["warnings"]


def _drain_body(evict: bool, reason: str, at: datetime | str | None) -> dict[str, Any]:
    from skyweb.moments import parse_moment

    moment = parse_moment(at) if isinstance(at, str) else at
    return without_none({"evict": evict, "reason": reason or None, "at": moment and moment.astimezone().isoformat()})


def _pool_path(*names: str) -> str:
    """The API path of a pool or, given two names, of one of its workers."""
    for name in map(str, names):
        if name in ("", ".", "..") or "/" in name:  # Such a name would make the URL match a different route.
            raise ClientError(f"{name!r} is not the name of a pool or a worker.")
    return "/pools/" + "/workers/".join(map(str, names))
