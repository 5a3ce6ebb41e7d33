"""The REST routes with which users list, download and delete outputs."""

import base64
import itertools
from datetime import datetime
from typing import cast

from django.http import HttpRequest, JsonResponse, StreamingHttpResponse
from django.utils.http import content_disposition_header
from ninja import Router
from typing_extensions import TypedDict

from jobs.access import get_job, select_jobs
from jobs.models import Job, Snapshot
from jobs.outputs import arrays, reading, selection, space, status, unsaved
from jobs.outputs.selection import Shown
from jobs.storage.api import chunks as chunk_routes
from jobs.storage.chunks import Scope
from skyweb.base.web.fields import Digest, Id, LongText, Text
from skyweb.base.web.openapi import BYTES, returns
from skyweb.base.web.streams import FileStream
from skyweb.protocol import SnapshotKind
from skyweb.snapshots.listing import file_row
from skyweb.snapshots.manifest import Entry
from users.access import caller_of

router = Router(tags=["outputs"])


class FileOut(TypedDict):
    path: str
    size: int
    modified_at: datetime
    sha256: str | None
    link: str | None


class SourceOut(TypedDict):
    snapshot_id: int
    job_id: int
    digest: str
    folder: str  # Where its files are in the listing. It is empty but for a group.


class OutputsOut(TypedDict):
    files: list[FileOut]
    size: int
    saved_at: datetime | None
    error: str | None
    warning: str | None
    unsaved: list[unsaved.UnsavedOut]
    sources: list[SourceOut]


class SnapshotOut(TypedDict):
    snapshot_id: int
    task: str
    attempt: int | None
    carried_from: int | None
    kind: str
    saved_at: datetime
    files: int
    size: int
    retry_starts_here: bool


class SnapshotList(TypedDict):
    snapshots: list[SnapshotOut]


class FreedOut(TypedDict):
    freed: int


def outputs_out(job: Job, found: list[Shown], max_files: int | None = None) -> OutputsOut:
    return OutputsOut(
        files=[_file_out(entry) for entry in itertools.islice(reading.files(job, found), max_files)],
        size=sum(one.snapshot.size for one in found),
        saved_at=max((one.snapshot.created_at for one in found), default=None),
        error=status.of_job(job).error or None,
        warning=" ".join(_warning(one) for one in found if one.snapshot.kind == SnapshotKind.UNFINISHED) or None,
        unsaved=unsaved.of_job(job),
        sources=[_source_out(one) for one in found],
    )


def snapshots_out(snapshots: list[Snapshot], starts: set[int]) -> list[SnapshotOut]:
    return [
        SnapshotOut(
            snapshot_id=one.id,
            task=one.task.name,
            attempt=one.attempt,
            carried_from=one.carried_from,
            kind=one.kind,
            saved_at=one.created_at,
            files=one.files,
            size=one.size,
            retry_starts_here=one.id in starts,
        )
        for one in snapshots
    ]


@router.get("/jobs/{int:job_id}/snapshots", response=SnapshotList)
def list_snapshots(request: HttpRequest, job_id: Id, task: Text | None = None) -> SnapshotList:
    """Lists the saves of `$SKYWEB_OUTPUT` that are kept, by task and oldest first."""
    job = get_job(caller_of(request), job_id)
    snapshots = selection.listed(job)
    starts = selection.retry_starts(job, snapshots)
    return SnapshotList(snapshots=snapshots_out(snapshots if task is None else selection.listed(job, task), starts))


@router.get("/jobs/{int:job_id}/outputs", response=OutputsOut)
def list_outputs(
    request: HttpRequest, job_id: Id, task: Text | None = None, snapshot: Id | None = None, files: bool = True
) -> OutputsOut:
    """Lists the files of the latest save of `$SKYWEB_OUTPUT`, or of one snapshot. `error` says why a save failed.

    With `files=false` the list is left empty, which is faster for a large output.
    """
    job = get_job(caller_of(request), job_id)
    with reading.held(job, task, snapshot) as found:
        return outputs_out(job, found, None if files else 0)


@router.delete("/jobs/{int:job_id}/outputs", response=FreedOut)
def delete_outputs(request: HttpRequest, job_id: Id) -> FreedOut:
    """Deletes all the outputs of an ended job. `freed` is in bytes."""
    caller = caller_of(request)
    return FreedOut(freed=space.delete(caller, get_job(caller, job_id)))


@router.get("/jobs/{int:job_id}/outputs.tar", openapi_extra=returns(BYTES, description="An uncompressed tar."))
def download_outputs(
    request: HttpRequest, job_id: Id, task: Text | None = None, snapshot: Id | None = None
) -> StreamingHttpResponse:
    name = f"job-{job_id}.tar" if snapshot is None else f"job-{job_id}-snapshot-{snapshot}.tar"
    return _attachment(name, reading.as_tar(get_job(caller_of(request), job_id), task, snapshot))


@router.get("/jobs/{int:job_id}/outputs/file", openapi_extra=returns(BYTES))
def download_output_file(
    request: HttpRequest, job_id: Id, path: LongText, task: Text | None = None, snapshot: Id | None = None
) -> StreamingHttpResponse:
    size, blocks = reading.one_file(get_job(caller_of(request), job_id), task, snapshot, path)
    response = _attachment(path.rpartition("/")[2], blocks)
    response["Content-Length"] = size
    return response


@router.post("/jobs/{int:job_id}/outputs/{digest}/chunks/read", include_in_schema=False)
def download_output_chunks(request: HttpRequest, job_id: Id, digest: Digest) -> StreamingHttpResponse:
    job = get_job(caller_of(request), job_id)
    return chunk_routes.read(request, Scope.of_outputs(job.lineage), reading.fetchable(job, digest))


@router.get("/jobs/A{int:number}/outputs/members", include_in_schema=False)
def download_array_outputs(request: HttpRequest, number: Id, task: Text | None = None, cursor: Id = 0) -> JsonResponse:
    """Gives the next few members of an array, each with the chunks of its output if that is small."""
    jobs = select_jobs(caller_of(request), [f"A{number}"])
    members, next_rank = arrays.page(jobs, cursor, task)
    rows = [
        {
            "rank": one.job.rank,
            "job_id": one.job.id,
            "status": one.job.status,
            "size": sum(shown.snapshot.size for shown in one.shown),
            "saved_at": max((shown.snapshot.created_at for shown in one.shown), default=None),
            "sources": [_source_out(shown) for shown in one.shown],
            "chunks": {digest: base64.b64encode(data).decode() for digest, data in one.chunks.items()},
        }
        for one in members
    ]
    return JsonResponse({"members": rows, "total": None if cursor else jobs.count(), "next": next_rank})


def _file_out(entry: Entry) -> FileOut:
    row = file_row(entry)
    return cast(FileOut, row | {"modified_at": datetime.fromisoformat(row["modified_at"])})


def _source_out(shown: Shown) -> SourceOut:
    snapshot = shown.snapshot
    folder = shown.prefix.removesuffix("/")
    return SourceOut(snapshot_id=snapshot.id, job_id=snapshot.task.job_id, digest=snapshot.digest, folder=folder)


def _warning(shown: Shown) -> str:
    whole = f" The last whole one is {shown.last_whole.id}." if shown.last_whole else ""
    return f"Snapshot {shown.snapshot.id} has files that were being written or were cut short.{whole}"


def _attachment(name: str, blocks: reading.Blocks) -> StreamingHttpResponse:
    """Returns a response that browsers save and never display, because a job may have written HTML with scripts."""
    name = "".join(filter(str.isprintable, name))
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    return StreamingHttpResponse(FileStream(blocks), content_type="application/octet-stream", headers=headers)
