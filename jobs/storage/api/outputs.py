"""The REST routes with which users list, download and delete outputs, and agents save and restore them."""

import json
import stat
from datetime import UTC, datetime
from typing import Any

from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header
from ninja import Router, Status
from typing_extensions import TypedDict

from jobs.access import get_job
from jobs.models import Allocation, Job
from jobs.models.storage import Saved
from jobs.storage import outputs
from jobs.storage.api.uploads import WorkerToken, part_of
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Id, LongText, Text
from skyweb.base.web.streams import FileStream
from users.access import caller_of

router = Router(tags=["outputs"])
for_agents: dict[str, Any] = {"auth": WorkerToken(), "include_in_schema": False}


class FileOut(TypedDict):
    path: str
    size: int
    modified_at: datetime
    sha256: str | None
    link: str | None


class OutputsOut(TypedDict):
    files: list[FileOut]
    size: int
    saved_at: datetime | None
    error: str | None


class FreedOut(TypedDict):
    freed: int


def outputs_out(job: Job, task: str | None = None) -> OutputsOut:
    found = outputs.of_job(job, task)
    files = [
        FileOut(
            path=_shown(prefix + name),
            size=saved.size,
            modified_at=datetime.fromtimestamp(min(max(saved.mtime, 0), 1 << 33), UTC),
            sha256=saved.content if stat.S_ISREG(saved.mode) else None,
            link=None if stat.S_ISREG(saved.mode) else _shown(saved.content),
        )
        for prefix, output in found
        for name, saved in output.entries.items()
        if not stat.S_ISDIR(saved.mode)
    ]
    return OutputsOut(
        files=files,
        size=sum(output.size for _, output in found),
        saved_at=max((output.saved_at for _, output in found if output.saved_at), default=None),
        error=next((output.error for _, output in found if output.error), None),
    )


@router.get("/jobs/{int:job_id}/outputs", response=OutputsOut)
def list_outputs(request: HttpRequest, job_id: Id, task: Text | None = None) -> OutputsOut:
    """Lists the files of the last complete save of `$SKYWEB_OUTPUT`. `error` says why a later save failed."""
    return outputs_out(get_job(caller_of(request), job_id), task)


@router.delete("/jobs/{int:job_id}/outputs", response=FreedOut)
def delete_outputs(request: HttpRequest, job_id: Id) -> FreedOut:
    """Deletes all the outputs of an ended job. `freed` is in bytes."""
    caller = caller_of(request)
    return FreedOut(freed=outputs.delete(caller, get_job(caller, job_id)))


@router.get("/jobs/{int:job_id}/outputs.tar")
def download_outputs(request: HttpRequest, job_id: Id, task: Text | None = None) -> StreamingHttpResponse:
    return _attachment(f"job-{job_id}.tar", outputs.as_tar(get_job(caller_of(request), job_id), task))


@router.get("/jobs/{int:job_id}/outputs/file")
def download_output_file(
    request: HttpRequest, job_id: Id, path: LongText, task: Text | None = None
) -> StreamingHttpResponse:
    size, chunks = outputs.one_file(get_job(caller_of(request), job_id), task, path)
    response = _attachment(path.rpartition("/")[2], chunks)
    response["Content-Length"] = size
    return response


@router.get("/agent/outputs/{int:allocation}", **for_agents)
def restore(request: HttpRequest, allocation: Id) -> StreamingHttpResponse:
    task = _node(request, allocation).task
    assert task
    return _attachment("output.tar", outputs.as_tar(task.job, task.name))


@router.get("/agent/outputs/{int:allocation}/terms", **for_agents)
def terms(request: HttpRequest, allocation: Id) -> dict[str, object]:
    return outputs.terms(_node(request, allocation))


@router.put("/agent/outputs/{int:allocation}", response={204: None}, **for_agents)
def receive(request: HttpRequest, allocation: Id) -> Status[None]:
    outputs.receive(_node(request, allocation), part_of(request))
    return Status(204, None)


@router.post("/agent/outputs/{int:allocation}", response={204: None}, **for_agents)
def commit(request: HttpRequest, allocation: Id) -> Status[None]:
    node = _node(request, allocation)
    try:  # Parsed by hand, because pydantic refuses a file name that is not UTF-8.
        body = json.loads(request.body)
        changed = {
            name: Saved(int(mode), 0, float(mtime), str(content))
            for name, (mode, _, mtime, content) in body["changed"].items()
        }
        removed = [str(name) for name in body["removed"]]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise Refused("The list of changes is malformed.") from None
    outputs.commit(node, changed, removed)
    return Status(204, None)


@router.post("/agent/outputs/{int:allocation}/failure", response={204: None}, **for_agents)
def note_failure(request: HttpRequest, allocation: Id) -> Status[None]:
    outputs.note_failure(_node(request, allocation), request.body.decode(errors="replace"))
    return Status(204, None)


def _node(request: HttpRequest, allocation: int) -> Allocation:
    return outputs.node_on(request.auth, allocation)  # type: ignore[attr-defined]


def _shown(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _attachment(name: str, chunks: outputs.Chunks) -> StreamingHttpResponse:
    """Returns a response that browsers save and never display, because a job may have written HTML with scripts."""
    name = "".join(filter(str.isprintable, name))
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    return StreamingHttpResponse(FileStream(chunks), content_type="application/octet-stream", headers=headers)
