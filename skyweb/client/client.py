"""`Client`, which has a method for each common operation of the REST API."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from skyweb import backoff
from skyweb.client import replies, rollouts
from skyweb.client.connection import RETRY_FOR, Connection, Retries
from skyweb.client.errors import ClientError, Unreachable
from skyweb.client.login import find_login
from skyweb.client.replies import LogChunk, StatusUpdate
from skyweb.client.task_file import TaskFile, local_path

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides

PAGE_SIZE = 1000
WAIT_POLL_SECONDS = 30.0

Target = int | str  # A job's id, or an array's, as in "A12".
Targets = Target | Iterable[Target]
_NOT_GIVEN: Any = object()


class _CommonFilters(TypedDict, total=False):
    status: str | Sequence[str] | None
    search: str | None
    user: str | None
    workspace: str | None
    label: str | None
    array: str | None
    error_key: str | None
    failed_on: str | None
    submitted_after: str | None
    submitted_before: str | None


class JobFilters(_CommonFilters, total=False):
    name: str | None
    pool: str | None
    skip_finished: bool
    group_arrays: bool


class _CancelChoice(_CommonFilters, total=False):
    dry_run: bool
    counted: str


class _Choice(_CancelChoice, total=False):
    name: str
    pool: str
    all_mine: bool
    all_users: bool


class _ScheduleOptions(TypedDict, total=False):
    time_zone: str | None
    overlap: str | None
    missed: str | None
    pool: str | None
    num_jobs: int | None
    workspace: str | None


class Client:
    """A client of one server.

    `on_notice` receives warnings and progress messages. `on_progress` receives a transfer's bytes done and its total
    size. The files in `secret_files` are left out of every folder that is uploaded.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        on_notice: Callable[[str], None] = lambda text: print(text, file=sys.stderr),
        on_progress: Callable[[int, int], None] = lambda sent, total: None,
        secret_files: Iterable[str | Path] = (),
    ) -> None:
        self.url, token = find_login(url, token)
        self._connection = Connection(self.url, token, on_notice)
        self._progress = on_progress
        self._secret_files = list(map(local_path, secret_files))
        self._warned: set[str] = set()

    def request(self, method: str, path: str, /, body: object = None, **query: object) -> Any:
        """Call any route, by its path under `/api/v1`, and return the reply's JSON. A failure is not retried."""
        method = method.upper()
        reply = self._connection.call(method, "/" + path.removeprefix("/"), body, query=query)
        if method != "GET" and isinstance(reply, dict):
            self._warn(reply.get("warnings", ()))
        return reply

    def read_all(self, path: str, /, *, limit: int | None = None, **query: object) -> Any:
        """Fetch the pages of a list and merge them into one reply, with at most `limit` rows if that is given."""
        rows: list[object] = []
        while True:
            page_size = PAGE_SIZE if limit is None else min(limit - len(rows), PAGE_SIZE)
            page = self._read("/" + path.removeprefix("/"), limit=page_size, **query)
            key = next(key for key, value in page.items() if isinstance(value, list))
            rows += page[key]
            if not page.get("next") or len(rows) == limit:
                return page | {key: rows[:limit]}
            query["cursor"] = page["next"]

    def launch(
        self,
        task: TaskFile | str | Path,
        overrides: "Overrides | None" = None,
        *,
        pool: str | None = None,
        num_jobs: int | None = None,
        after: Targets = (),
        workspace: str | None = None,
        command_line: Sequence[str] = (),
    ) -> replies.Submitted:
        """Submit a task file, and return once the server has committed it."""
        body = self.prepare(task, overrides, command_line=command_line)
        placement = {"pool": pool, "num_jobs": num_jobs, "after": _flatten(after), "workspace": workspace}
        return self._submit("/jobs", body | _without_none(placement))

    def prepare(
        self,
        task: TaskFile | str | Path,
        overrides: "Overrides | None" = None,
        *,
        as_pool: bool = False,
        command_line: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Parse a task file, upload its local paths, and return the body of the request that submits it.

        A bad file raises `SpecError` before anything is uploaded.
        """
        return self._prepare(task, overrides, as_pool, command_line)

    def _prepare(
        self,
        task: TaskFile | str | Path,
        overrides: "Overrides | None",
        as_pool: bool = False,
        command_line: Sequence[str] = (),
        secret_names: Sequence[str] = (),
    ) -> dict[str, Any]:
        from skyweb.client.submission import check_locally, file_with_secrets, request_body, secret_file_names
        from skyweb.client.uploads import upload
        from skyweb.spec.unsupported import INFRA_DEPENDENT

        task = task if isinstance(task, TaskFile) else TaskFile.read(task)
        parsed = check_locally(task, overrides, as_pool)
        # Skip the warnings that depend on the infra. Only the server knows the infra, and it returns those that apply.
        self._warn(str(warning) for warning in parsed.warnings if warning.key not in INFRA_DEPENDENT)
        paths = dict.fromkeys(path for stage in parsed.spec.tasks for path in stage.local_paths)
        workdirs = {stage.workdir for stage in parsed.spec.tasks}
        # Build the body before uploading, because the git checkout may change during a long upload.
        body = request_body(task, overrides, parsed, command_line)
        secret_files = [*self._secret_files, *filter(None, [file_with_secrets(task, parsed)])]
        secret_files += [local_path(root or ".") / name for root in workdirs for name in secret_names]
        if secret_files and not as_pool:
            body["secret_files"] = secret_file_names(secret_files, workdirs)
        return body | {
            "uploads": {path: upload(self._connection, path, self._progress, secret_files) for path in paths}
        }

    def upload(self, path: str | Path) -> str:
        """Upload a file or a folder, except what its ignore rules exclude, and return the upload's digest."""
        from skyweb.client.uploads import upload

        return upload(self._connection, str(path), self._progress, self._secret_files)

    def jobs(self, *, limit: int | None = 50, **filters: Unpack[JobFilters]) -> replies.JobList:
        """List the newest `limit` jobs that match the filters of `GET /jobs`. With `limit=None`, list them all."""
        if unknown := filters.keys() - JobFilters.__annotations__:
            raise TypeError(f"{min(unknown)!r} is not a filter. Use {', '.join(JobFilters.__annotations__)}.")
        return self.read_all("/jobs", limit=limit, **filters)

    def job(self, job_id: int) -> replies.Job:
        return self._read(f"/jobs/{job_id}")

    def array(self, array: str) -> replies.Array:
        """Describe an array, such as "A12": its progress, its failures in groups, and its pool versions."""
        if not str(array).strip().isalnum():  # Other characters could make the URL match a different route.
            raise ClientError(f"{array!r} is not an array's id, such as A12.")
        return self._read(f"/arrays/{str(array).strip()}")

    def events(self, job_id: int) -> list[replies.Event]:
        return self.read_all(f"/jobs/{job_id}/events")["events"]

    def logs(
        self,
        job_id: int,
        *,
        follow: bool = False,
        tail: int | None = None,
        task: int | str | None = None,
        attempt: int | None = None,
        node: int | None = None,
    ) -> Iterator[LogChunk | StatusUpdate]:
        """Yield the job's output, and each change of its status. With `follow`, reconnect after any outage."""
        return self._log(f"/jobs/{job_id}/logs", follow, tail=tail, task=task, attempt=attempt, node=node)

    def search_log(
        self,
        job_id: int,
        text: str,
        *,
        task: int | str | None = None,
        attempt: int | None = None,
        node: int | None = None,
    ) -> Iterator[replies.LogMatch]:
        """Yield the lines of the newest matching log that show `text`, ignoring colours and ASCII letters' case."""
        offset, choice = 0, {"task": task, "attempt": attempt, "node": node}
        while offset is not None:
            found = self.request("GET", f"/jobs/{job_id}/logs/search", text=text, offset=offset, **choice)
            yield from found["matches"]
            offset = found["next"]

    def wait(
        self,
        *targets: Targets,
        timeout: float | None = None,
        on_update: Callable[[replies.Waited], None] = lambda reply: None,
        interval: float = WAIT_POLL_SECONDS,
    ) -> replies.Waited:
        """Wait until all the targets have ended, retrying through outages. On a timeout, `done` is false.

        Until then, `on_update` receives their progress every `interval` seconds.
        """
        if not 0 < interval <= 60:
            raise ValueError("interval must be above 0, and at most 60 seconds.")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        retries = Retries(self._connection, math.inf)
        reply: replies.Waited = {"done": False, "status_counts": {}}
        job_ids = _flatten(*targets)
        while True:
            seconds = max(0, min(deadline - time.monotonic(), interval))
            body = {"job_ids": job_ids, "timeout": seconds}
            try:
                reply = self._connection.call("POST", "/jobs/wait", body, timeout=seconds + 15)
                retries.succeeded()
            except ClientError as error:
                retries.pause_or_raise(error)
            else:
                if not reply["done"] and time.monotonic() < deadline:
                    on_update(reply)
            if reply["done"] or (time.monotonic() >= deadline and self._connection.was_reached):
                return reply

    def cancel(
        self,
        *targets: Targets,
        name: str = _NOT_GIVEN,
        pool: str = _NOT_GIVEN,
        all_mine: bool = False,
        all_users: bool = False,
        **choice: Unpack[_CancelChoice],
    ) -> replies.Cancelled:
        """Cancel the targets, or the unfinished jobs that match all the filters, which are those of `jobs`.

        Filters match your own jobs, unless `user`, `array` or `all_users` is given. A `dry_run` changes nothing. Pass
        its `["matched"]["counted"]` as `counted`, with the same filters, to spare every job that it did not count.
        """
        # None counts as not given only where the call has nothing but these four to choose by.
        named = {"name": name, "pool": pool}
        named = {key: one for key, one in named.items() if one is not _NOT_GIVEN and (one is not None or choice)}
        whose = {"all_mine": bool(all_mine), "all_users": bool(all_users)}
        return self._act("cancel", targets, {**whose, **named, **choice})

    def retry(
        self,
        *targets: Targets,
        fresh: bool = False,
        resume: bool = False,
        snapshot: int | None = None,
        with_dependents: bool = False,
        worker: str | None = None,
        overrides: "Overrides | None" = None,
        file: TaskFile | str | Path | None = None,
        pool: str | None = None,
        command_line: Sequence[str] = (),
    ) -> replies.Submitted:
        """Continue ended jobs as new jobs. For an array, retry only the members that did not succeed.

        With `worker`, retry only the jobs that failed on the worker of that name.
        """
        from skyweb.client.submission import flags_body, secret_file_names, secret_files_of

        job_ids = _flatten(*targets)
        body = flags_body(overrides, command_line)
        if file is not None:
            secret_names = secret_files_of(map(self._latest_try, job_ids), has_new_file=True)
            body = self._prepare(file, overrides, False, command_line, secret_names)
        elif overrides and overrides.workdir:
            secret_names = secret_files_of(map(self._latest_try, job_ids), has_new_file=False)
            # Only the server has the job's file, so a placeholder is prepared to upload the workdir.
            flags = type(overrides)(workdir=overrides.workdir, envs=overrides.envs, secrets=overrides.secrets)
            prepared = self._prepare(TaskFile("run: 'true'", "--workdir"), flags, secret_names=secret_names)
            body |= {name: prepared.get(name) for name in ("uploads", "git_commit", "secret_files")}
        elif self._secret_files:
            body["secret_files"] = secret_file_names(self._secret_files, ())
        choices = {"fresh": fresh, "resume": resume, "with_dependents": with_dependents}
        body |= {name: True for name, chosen in choices.items() if chosen} | {"snapshot": snapshot, "pool": pool}
        return self._submit("/jobs/retry", _without_none(body | {"worker": worker}) | {"job_ids": job_ids})

    def set_priority(self, *targets: Targets, priority: int, **choice: Unpack[_Choice]) -> replies.Changed:
        """Change the priority of jobs that are still waiting. Choose them as for `cancel`."""
        return self._act("priority", targets, choice, priority=priority)

    def hold(self, *targets: Targets, **choice: Unpack[_Choice]) -> replies.Changed:
        """Keep jobs that are still waiting from starting, until `release` is called. Choose them as for `cancel`."""
        return self._act("hold", targets, choice)

    def release(self, *targets: Targets, **choice: Unpack[_Choice]) -> replies.Changed:
        return self._act("release", targets, choice)

    def snapshots(self, job_id: int, *, task: int | str | None = None) -> list[replies.Snapshot]:
        """List the saves of the job's $SKYWEB_OUTPUT that are kept, by task and oldest first."""
        return self._read(f"/jobs/{job_id}/snapshots", task=task)["snapshots"]

    def outputs(self, job_id: int, *, task: int | str | None = None, snapshot: int | None = None) -> replies.Outputs:
        """List the files of the job's saved $SKYWEB_OUTPUT, or of one of its snapshots."""
        from skyweb.client.outputs import listing

        return listing(self._connection, job_id, task, snapshot)

    def download(
        self, job_id: Target, folder: str | Path, *, task: int | str | None = None, snapshot: int | None = None
    ) -> replies.Outputs:
        """Download the job's saved $SKYWEB_OUTPUT into a folder, and return the list of its files.

        With an array's id, each member gets a folder that is named by its rank. If some have saved nothing, this
        downloads the others and then raises `ClientError`.
        """
        from skyweb.client.array_outputs import download_array
        from skyweb.client.outputs import download

        if not (array := str(job_id).strip().upper()).startswith("A"):
            return download(self._connection, job_id, local_path(folder), task, snapshot, self._progress)
        if snapshot is not None:
            raise ClientError(f"A snapshot is of one job. `skyweb jobs queue --array {array}` lists the array's jobs.")
        return download_array(self._connection, array, local_path(folder), task, self._progress)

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
        return self.request("PUT", _pool_path(name), _without_none(body))

    def resize_pool(self, name: str, workers: int) -> replies.AppliedPool:
        return self.request("PUT", _pool_path(name), {"workers": workers})

    def rollback_pool(self, name: str, *, to: int | None = None) -> replies.AppliedPool:
        """Go back to version `to`, or else to the last version that served. This does not wait."""
        return self.request("POST", f"{_pool_path(name)}/rollback", _without_none({"to": to}))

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
        return self.request("POST", f"{_pool_path(pool)}/tokens", _without_none({"expires_in": expires_in}))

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

    def volume_losses(self, name: str, *, workspace: str | None = None, purge: bool = False) -> list[str]:
        """Say what would be lost if the volume were deleted. It changes nothing."""
        return self._read(f"/volumes/{name}/losses", workspace=workspace, purge=purge)["warnings"]

    def storage_losses(self, name: str, *, workspace: str | None = None, purge: bool = False) -> list[str]:
        """Say what would be lost if the named storage were deleted. It changes nothing."""
        return self._read(f"/storage/{name}/losses", workspace=workspace, purge=purge)["warnings"]

    def schedules(self) -> list[replies.ScheduleSummary]:
        return self.read_all("/schedules")["schedules"]

    def schedule(self, schedule_id: int) -> replies.Schedule:
        return self._read(f"/schedules/{int(schedule_id)}")

    def create_schedule(
        self,
        task: TaskFile | str | Path,
        overrides: "Overrides | None" = None,
        *,
        cron: str,
        command_line: Sequence[str] = (),
        **options: Unpack[_ScheduleOptions],
    ) -> replies.ScheduleSummary:
        """Launch a task file whenever `cron` is due. Every run uses the local paths as they are uploaded now."""
        body = self.prepare(task, overrides, command_line=command_line) | _without_none({"cron": cron, **options})
        return self._submit("/schedules", body, "The schedule may have been made: see `skyweb schedules`.")

    def update_schedule(
        self,
        schedule_id: int,
        task: TaskFile | str | Path | None = None,
        overrides: "Overrides | None" = None,
        *,
        cron: str | None = None,
        paused: bool | None = None,
        unset: Iterable[str] = (),
        command_line: Sequence[str] = (),
        **options: Unpack[_ScheduleOptions],
    ) -> replies.Schedule:
        """Change only what is given. `unset` names what to remove, such as "gpus", "pool" or "envs.LR"."""
        from skyweb.client.schedules import edit_body
        from skyweb.client.submission import secret_file_names

        stored = self.schedule(schedule_id)

        def prepare(file: TaskFile | str | Path, flags: "Overrides") -> dict[str, Any]:
            return self._prepare(file, flags, False, command_line, stored["secret_files"])

        given = _without_none({"cron": cron, "paused": paused, **options})
        if self._secret_files:
            given["secret_files"] = secret_file_names(self._secret_files, ())
        body = edit_body(stored, given, task, overrides, unset, command_line, prepare)
        return self.request("PATCH", f"/schedules/{stored['schedule_id']}", body)

    def delete_schedule(self, schedule_id: int) -> None:
        self.request("DELETE", f"/schedules/{int(schedule_id)}")

    def export_users(self, *, password_hashes: bool = False) -> bytes:
        """Export the users as CSV that `POST /users.csv` can import. Admins only.

        With `password_hashes`, the imported users keep their passwords.
        """
        query = {"password_hashes": True} if password_hashes else {}
        with self._connection.open("GET", "/users.csv", query=query) as response:
            return response.read()

    def _act(self, verb: str, targets: Sequence[Targets], choice: Mapping[str, object], **more: int) -> Any:
        body: dict[str, object] = dict(more)
        for key, value in choice.items():
            if key not in _Choice.__annotations__:
                raise TypeError(f"{key!r} is not a filter. Use {', '.join(_Choice.__annotations__)}.")
            if value is None:  # Ignoring it would choose more jobs than were meant.
                raise ClientError(f"{key} is None. Give it a value, or leave it out.")
            body["all" if key == "all_mine" else key] = value
        if isinstance(body.get("status"), str):
            body["status"] = [body["status"]]
        # Send an empty list of ids too. If it were dropped, `cancel([], pool="p")` would cancel all of the pool's jobs.
        if targets:
            body["job_ids"] = _flatten(*targets)
        # Retry only a cancel by id. A filter could match jobs that were submitted since the first try.
        retry_for = RETRY_FOR if targets and verb == "cancel" else None
        return self._connection.call("POST", f"/jobs/{verb}", body, retry_for=retry_for)

    def _latest_try(self, target: Target) -> replies.Job:
        """Returns the job's latest try, or an array's newest member."""
        if not (name := str(target).strip()).isdecimal():
            if not (members := self.jobs(array=name, limit=1)["jobs"]):
                raise ClientError(f"There is no array {name}.")
            name = str(members[0]["job_id"])
        job = self.job(int(name))
        return self.job(job["latest_try"]) if job["latest_try"] else job

    def _warn(self, warnings: Iterable[str]) -> None:
        """Shows each warning only once, because the client and the server both parse a task file and report on it."""
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._connection.notify(f"Warning: {warning}")

    def _read(self, path: str, **query: object) -> Any:
        # Retry only if this client has reached the server before, so that a wrong URL fails at once.
        retry_for = RETRY_FOR if self._connection.was_reached else None
        return self._connection.call("GET", path, query=query, retry_for=retry_for)

    def _submit(
        self,
        path: str,
        body: dict[str, Any],
        if_lost: str = "The job may have been submitted: see `skyweb jobs queue`.",
    ) -> Any:
        headers = {"Idempotency-Key": os.urandom(16).hex()}
        try:
            reply = self._connection.call("POST", path, body, headers=headers, retry_for=RETRY_FOR)
        except Unreachable as error:
            if not self._connection.was_reached:
                raise
            raise Unreachable(f"{error} {if_lost}") from None
        self._warn(reply["warnings"])
        return reply

    def _log(self, path: str, follow: bool, **selection: object) -> Iterator[LogChunk | StatusUpdate]:
        query = {"format": "frames", "follow": follow, **selection}
        retries = Retries(self._connection, math.inf if follow else RETRY_FOR)
        latest = None
        while True:
            try:
                for frame, data in self._frames(path, query):
                    retries.succeeded()
                    query["cursor"] = frame.get("cursor") or query.get("cursor")
                    if frame["type"] == "log":
                        source = frame["task"], frame["task_name"], frame["attempt"], frame["node"], frame["num_nodes"]
                        yield LogChunk(*source, data)
                    elif frame["type"] == "status":
                        update = StatusUpdate(frame["status"], frame["reason"] or "", frame["exit_code"], frame["done"])
                        if update != latest:
                            yield (latest := update)
                        if update.done:
                            return
            except ClientError as error:
                retries.pause_or_raise(error)

    def _frames(self, path: str, query: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Yields each complete frame of a log stream, as its JSON header and its bytes.

        The caller stops reading at the final frame, so reaching the end of the response raises Unreachable.
        """
        with self._connection.open("GET", path, query=query) as response:
            while (line := response.readline()).endswith(b"\n"):
                try:
                    frame = json.loads(line)
                    data = response.read(frame["size"]) if frame["size"] else b""
                except (ValueError, LookupError, TypeError):
                    raise self._connection.not_skyweb() from None
                if len(data) < frame["size"]:
                    break
                yield frame, data
        raise Unreachable(f"Lost the connection to {self.url}.")


def _flatten(*targets: Targets) -> list[Target]:
    """Flattens ids and lists of ids. A string such as "A12" is one id, not a list of characters."""
    lists = (each if isinstance(each, Iterable) and not isinstance(each, str) else [each] for each in targets)
    return [one for each in lists for one in each]


def _drain_body(evict: bool, reason: str, at: datetime | str | None) -> dict[str, Any]:
    from skyweb.moments import parse_moment

    moment = parse_moment(at) if isinstance(at, str) else at
    return _without_none({"evict": evict, "reason": reason or None, "at": moment and moment.astimezone().isoformat()})


def _pool_path(*names: str) -> str:
    """The API path of a pool or, given two names, of one of its workers."""
    for name in map(str, names):
        if name in ("", ".", "..") or "/" in name:  # Such a name would make the URL match a different route.
            raise ClientError(f"{name!r} is not the name of a pool or a worker.")
    return "/pools/" + "/workers/".join(map(str, names))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
