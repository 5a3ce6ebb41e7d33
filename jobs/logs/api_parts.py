"""Reading and searching one log by byte offset, without sending all of it."""

from django.http import HttpRequest, HttpResponse
from ninja import P, Query, QueryEx, Router

from jobs.access import get_job
from jobs.logs import files, follow, search
from jobs.logs.api import Choice
from skyweb.base.errors import NotFound
from skyweb.base.web.fields import Id
from users.access import caller_of

router = Router(tags=["logs"])
MOST_BYTES = 1 << 20
FURTHEST = 1 << 50


@router.get("/jobs/{int:job_id}/logs/range")
def read_log_range(
    request: HttpRequest,
    job_id: Id,
    choice: Query[Choice],
    offset: QueryEx[int, P(ge=0, le=FURTHEST)] = 0,
    size: QueryEx[int, P(ge=0, le=MOST_BYTES)] = files.BLOCK,
) -> HttpResponse:
    """Bytes of the newest log that matches. The header `Log-Size` gives its whole length."""
    log_id = _newest_log(request, job_id, choice)
    data = files.read(log_id, offset, size)
    return HttpResponse(data, content_type="application/octet-stream", headers={"Log-Size": files.size_of(log_id)})


@router.get("/jobs/{int:job_id}/logs/search", response=search.Found)
def search_log(
    request: HttpRequest,
    job_id: Id,
    choice: Query[Choice],
    text: QueryEx[str, P(min_length=1, max_length=200)],
    offset: QueryEx[int, P(ge=0, le=FURTHEST)] = 0,
) -> search.Found:
    """Up to 100 lines, from up to 32 MiB, of the newest log that matches. Pass `next` as `offset` to go on."""
    return search.search(_newest_log(request, job_id, choice), text, offset)


def _newest_log(request: HttpRequest, job_id: int, choice: Choice) -> int:
    source = follow.JobLogs.of(get_job(caller_of(request), job_id), choice.task, choice.attempt, choice.node)
    if found := source.snapshot().logs:
        return found[-1].id
    raise NotFound(f"Job {job_id} has no such log yet.")
