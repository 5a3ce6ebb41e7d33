"""The REST routes with which clients send uploads and agents fetch them, and the authentication of agents."""

import os
from collections.abc import Generator

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, StreamingHttpResponse
from django.utils import timezone
from ninja import P, QueryEx, Router
from ninja.security import HttpBearer

from jobs.storage import uploads
from pools.models import Worker
from pools.workers import receipts
from skyweb.base import upload_files
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web.fields import Digest, Id
from skyweb.base.web.streams import FileStream
from skyweb.protocol import LIVE
from users.access import caller_of
from users.tokens.issue import digest_of

router = Router(tags=["uploads"])
BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class NotYet(Refused):
    """The server was restored from a backup, and cannot check the request until the worker's agent has reported."""

    # An agent retries after a 503. It would give up after an ordinary refusal, and its job would lose its output.
    status = 503


class WorkerToken(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Worker | None:
        worker = Worker.objects.filter(token_digest=digest_of(token)).first()
        if worker and worker.state == Worker.State.GONE:
            return None
        if worker.unreported if worker else receipts.accepted_key(timezone.now()):
            raise NotYet("The server has been restored from a backup, and waits for this worker's agent to connect.")
        return worker


def part_of(request: HttpRequest) -> bytes:
    """Reads the request's body. Avoids `request.body`, whose cached copy stays in memory until garbage collection."""
    data = request.read(settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1)
    if len(data) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
        raise RequestDataTooBig
    return data


@router.get("/uploads/{digest}", response=uploads.Progress)
def show_upload(request: HttpRequest, digest: Digest) -> uploads.Progress:
    """Shows how much of an upload has arrived. The digest is the SHA-256 of the tar before it is gzipped."""
    return uploads.progress(caller_of(request), digest)


@router.put("/uploads/{digest}", response=uploads.Progress, openapi_extra={"requestBody": {"content": BYTES}})
def upload_part(request: HttpRequest, digest: Digest, offset: QueryEx[int, P(ge=0)] = 0) -> uploads.Progress:
    """Stores one part. The body is up to 4 MiB of the gzipped tar. Offset 0 restarts the upload."""
    return uploads.receive(caller_of(request), digest, offset, part_of(request))


@router.post("/uploads/{digest}", response=uploads.Progress)
def complete_upload(request: HttpRequest, digest: Digest) -> uploads.Progress:
    return uploads.complete(caller_of(request), digest)


@router.get("/agent/uploads/{digest}", auth=WorkerToken(), include_in_schema=False)
def fetch_upload(request: HttpRequest, digest: Digest, offset: Id = 0) -> StreamingHttpResponse:
    """Streams an upload to a worker, but only if one of the worker's live allocations uses it."""
    worker: Worker = request.auth  # type: ignore[attr-defined]
    live = worker.allocations.filter(observed__in=LIVE).values_list("job__submission__uploads", "pool_version__uploads")
    path = upload_files.path_of(digest)
    if not any(digest in (owned or {}).values() for pair in live for owned in pair) or not path.exists():
        raise NotFound("This worker has no job with that upload.")
    left = max(0, path.stat().st_size - offset)

    def chunks() -> Generator[bytes, None, None]:
        with path.open("rb") as file:
            file.seek(-left, os.SEEK_END)
            yield from iter(lambda: file.read(1 << 20), b"")

    return StreamingHttpResponse(
        FileStream(chunks()), content_type="application/gzip", headers={"Content-Length": left}
    )
