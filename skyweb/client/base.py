"""What the parts of `Client` share: requests, uploads and log streams."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skyweb.client.connection import RETRY_FOR, Connection, Retries
from skyweb.client.errors import ClientError, Unreachable
from skyweb.client.login import find_login
from skyweb.client.replies import LogChunk, StatusUpdate
from skyweb.client.task_file import TaskFile, local_path

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides

PAGE_SIZE = 1000


class BaseClient:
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


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
