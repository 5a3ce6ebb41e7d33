"""Plain SQL for a launch, which is a hot path."""

from jobs.models import Submission
from skyweb.base.db import sql


def submission_with_key(owner_id: int, idempotency_key: str) -> Submission | None:
    # `NOT (idempotency_key = '')` repeats the condition of a partial index word for word. Otherwise SQLite would not
    # use that index.
    condition = "owner_id = %s AND idempotency_key = %s AND NOT (idempotency_key = '')"
    return next(iter(sql.select(Submission, condition, owner_id, idempotency_key)), None)
