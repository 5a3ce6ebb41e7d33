"""Downloads the outputs of an array's members, each into a folder that is named by its rank."""

import base64
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from skyweb.client import outputs
from skyweb.client.connection import RETRY_FOR, Connection
from skyweb.client.errors import ClientError
from skyweb.client.replies import Outputs
from skyweb.snapshots import chunks, manifest
from skyweb.snapshots.chunks import MissingChunk, OnChunk, SnapshotError

MAX_RANKS_NAMED = 20
Member = dict[str, Any]


def download_array(
    connection: Connection, array: str, folder: Path, task: int | str | None, progress: outputs.Progress
) -> Outputs:
    whole = Outputs(files=[], size=0, saved_at=None, error=None, warning=None, unsaved=[], sources=[])
    missing, partial, total = [], [], 0
    for member, total, total_size in _members(connection, array, task):  # noqa: B007 (`total` is used after the loop)
        if not member["sources"]:
            missing.append(member)
            continue
        if member["status"] != "SUCCEEDED":
            partial.append(member)
        rank = int(member["rank"])
        found = _download(connection, member, folder / str(rank), task)
        for file in found["files"]:
            file["path"] = f"{rank}/{file['path']}"
        for source in found["sources"]:
            source["folder"] = f"{rank}/{source['folder']}".removesuffix("/")
        whole["files"] += found["files"]
        whole["sources"] += found["sources"]
        whole["unsaved"] += found["unsaved"]
        whole["size"] += found["size"]
        whole["saved_at"] = max(whole["saved_at"] or "", found["saved_at"] or "")
        whole["error"] = whole["error"] or found["error"]
        if total_size:
            progress(min(whole["size"], total_size), total_size)
    if partial:
        whole["warning"] = f"The output may be incomplete for members that have not succeeded: {_ranks(partial)}."
        connection.notify(f"Warning: {whole['warning']}")
    if missing:
        others = f" The others are in {folder}." * (len(missing) < total)
        raise ClientError(
            f"{array} has no saved output for {len(missing):,} of {total:,} members: {_ranks(missing)}.{others}"
            f" `skyweb jobs queue --array {array}` shows their jobs."
        )
    return whole


def _members(connection: Connection, array: str, task: int | str | None) -> Iterator[tuple[Member, int, int]]:
    """Yields each member, with the number of members and an estimate of their outputs' total size."""
    cursor, total, seen, size = 0, 0, 0, 0
    while cursor is not None:
        query = {"task": task, "cursor": cursor}
        page = connection.call("GET", f"/jobs/{array}/outputs/members", query=query, retry_for=RETRY_FOR)
        cursor, total = page["next"], total or page["total"]
        seen, size = seen + len(page["members"]), size + sum(one["size"] for one in page["members"])
        for member in page["members"]:
            yield member, total, size * total // seen


def _download(connection: Connection, member: Member, folder: Path, task: int | str | None) -> Outputs:
    if not member["chunks"]:
        own = copy.copy(connection)
        own.notify = lambda text: connection.notify(f"Rank {member['rank']}: {text}")
        return outputs.download(own, member["job_id"], folder, task, None, lambda done, total: None)
    sent, files = _Sent(member["chunks"]), []
    try:
        for source in member["sources"]:
            files += outputs.put_in(folder, source, manifest.read(sent, source["digest"]), sent)
    except (OSError, SnapshotError) as error:
        raise ClientError(f"Cannot put the output in {folder}: {getattr(error, 'strerror', error)}") from None
    size, saved_at, sources = member["size"], member["saved_at"], member["sources"]
    return Outputs(files=files, size=size, saved_at=saved_at, error=None, warning=None, unsaved=[], sources=sources)


def _ranks(members: list[Member]) -> str:
    """Lists the members by status, as in `ranks 3, 7 (FAILED); rank 9 (RUNNING)`."""
    parts = []
    for status in dict.fromkeys(one["status"] for one in members):
        ranks = [str(one["rank"]) for one in members if one["status"] == status]
        more = f" and {len(ranks) - MAX_RANKS_NAMED:,} more" * (len(ranks) > MAX_RANKS_NAMED)
        parts.append(f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:MAX_RANKS_NAMED])}{more} ({status})")
    return "; ".join(parts)


class _Sent:
    """The chunks that came in the list of members."""

    def __init__(self, encoded: Mapping[str, str]) -> None:
        self._encoded = encoded

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        for digest in wanted:
            if digest not in self._encoded:
                raise MissingChunk(digest)
            on_chunk(digest, chunks.decode(digest, base64.b64decode(self._encoded[digest])))
