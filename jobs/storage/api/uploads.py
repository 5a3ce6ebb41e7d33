"""The REST routes with which clients send uploads and agents fetch them, and the authentication of agents."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.utils import timezone
from ninja import P, QueryEx, Router
from ninja.security import HttpBearer

from jobs.models import Upload
from jobs.storage import uploads
from jobs.storage.api import chunks
from jobs.storage.chunks import Scope, chunk_test
from pools.models import Worker
from pools.workers import receipts
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web.fields import Digest
from skyweb.base.web.openapi import BYTES, TAKES_BYTES, returns
from skyweb.protocol import LIVE
from skyweb.snapshots.chunks import SnapshotError
from users.access import caller_of
from users.tokens.issue import digest_of

router = Router(tags=["uploads"])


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


@router.post("/uploads/chunks/missing", openapi_extra=TAKES_BYTES | returns(BYTES))
def missing_upload_chunks(request: HttpRequest) -> HttpResponse:
    """Takes up to 512 digests of chunks, of 32 bytes each, and returns those that the caller has yet to send."""
    return chunks.missing(request, uploads.own_scope(caller_of(request)))


@router.put("/uploads/chunks", response={204: None}, openapi_extra=TAKES_BYTES)
def send_upload_chunks(request: HttpRequest) -> HttpResponse:
    """Stores chunks. Each is its digest (32 bytes), the length of the rest (4 bytes, big-endian), and the rest."""
    return chunks.receive(request, uploads.own_scope(caller_of(request)))


@router.post("/uploads/snapshots/{digest}", response=uploads.Progress)
def publish_upload(request: HttpRequest, digest: Digest) -> uploads.Progress:
    """Makes an upload of the snapshot whose root chunk has this digest. 409 means that a chunk is missing."""
    return uploads.publish(caller_of(request), digest)


@router.get("/uploads/{digest}", response=uploads.Progress)
def show_upload(request: HttpRequest, digest: Digest) -> uploads.Progress:
    """Shows how much of an upload has arrived. The digest is the SHA-256 of the tar before it is gzipped."""
    return uploads.progress(caller_of(request), digest)


@router.put("/uploads/{digest}", response=uploads.Progress, openapi_extra=TAKES_BYTES)
def upload_part(request: HttpRequest, digest: Digest, offset: QueryEx[int, P(ge=0)] = 0) -> uploads.Progress:
    """Stores one part. The body is up to 4 MiB of the gzipped tar. Offset 0 restarts the upload."""
    return uploads.receive(caller_of(request), digest, offset, chunks.body_of(request))


@router.post("/uploads/{digest}", response=uploads.Progress)
def complete_upload(request: HttpRequest, digest: Digest) -> uploads.Progress:
    """Checks the parts against the digest. A launch can then name the digest in `uploads`."""
    return uploads.complete(caller_of(request), digest)


@router.get("/agent/uploads/{digest}", auth=WorkerToken(), include_in_schema=False)
def find_upload(request: HttpRequest, digest: Digest) -> dict[str, str]:
    return {"snapshot": _used_by_worker(request, digest, uploads.find_whole).snapshot}


@router.post("/agent/uploads/{digest}/chunks/read", auth=WorkerToken(), include_in_schema=False)
def read_upload_chunks(request: HttpRequest, digest: Digest) -> StreamingHttpResponse:
    return chunks.read(request, *_chunks_for_worker(request, digest))


@router.post("/agent/uploads/{digest}/chunks/check", auth=WorkerToken(), include_in_schema=False)
def check_upload_chunks(request: HttpRequest, digest: Digest) -> HttpResponse:
    return chunks.check(request, *_chunks_for_worker(request, digest))


def _chunks_for_worker(request: HttpRequest, digest: str) -> tuple[Scope, Callable[[str], bool]]:
    """Returns an upload's scope, and a test of whether a chunk is part of the upload."""
    scope = uploads.scope_of(upload := _used_by_worker(request, digest, uploads.find))
    try:
        return scope, chunk_test(scope, upload.snapshot)
    except SnapshotError as error:
        raise NotFound(str(error)) from None


def _used_by_worker(request: HttpRequest, digest: str, find: Callable[[str], Upload | None]) -> Upload:
    """Returns an upload, but only if one of the calling worker's live allocations uses it."""
    worker: Worker = request.auth  # type: ignore[attr-defined]
    live = worker.allocations.filter(observed__in=LIVE).values_list("job__submission__uploads", "pool_version__uploads")
    if any(digest in (used or {}).values() for pair in live for used in pair) and (upload := find(digest)):
        return upload
    raise NotFound("This worker has no job with that upload.")
