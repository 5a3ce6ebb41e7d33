"""`Client`, which has a method for each common operation of the REST API. This module has those for jobs."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from skyweb.client import replies
from skyweb.client.base import without_none
from skyweb.client.connection import RETRY_FOR, Retries
from skyweb.client.errors import ClientError
from skyweb.client.pools import PoolMethods
from skyweb.client.replies import LogChunk, StatusUpdate
from skyweb.client.schedules import ScheduleMethods
from skyweb.client.task_file import TaskFile, local_path

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides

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


class Client(PoolMethods, ScheduleMethods):
    """A client of one server.

    `on_notice` receives warnings and progress messages. `on_progress` receives a transfer's bytes done and its total
    size. The files in `secret_files` are left out of every folder that is uploaded.
    """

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
        return self._submit("/jobs", body | without_none(placement))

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
        return self._submit("/jobs/retry", without_none(body | {"worker": worker}) | {"job_ids": job_ids})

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

    def volume_losses(self, name: str, *, workspace: str | None = None, purge: bool = False) -> list[str]:
        """Say what would be lost if the volume were deleted. It changes nothing."""
        return self._read(f"/volumes/{name}/losses", workspace=workspace, purge=purge)["warnings"]

    def storage_losses(self, name: str, *, workspace: str | None = None, purge: bool = False) -> list[str]:
        """Say what would be lost if the named storage were deleted. It changes nothing."""
        return self._read(f"/storage/{name}/losses", workspace=workspace, purge=purge)["warnings"]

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


def _flatten(*targets: Targets) -> list[Target]:
    """Flattens ids and lists of ids. A string such as "A12" is one id, not a list of characters."""
    lists = (each if isinstance(each, Iterable) and not isinstance(each, str) else [each] for each in targets)
    return [one for each in lists for one in each]
