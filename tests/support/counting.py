"""Counts queries in the same way on SQLite and PostgreSQL."""

from contextlib import contextmanager

from django.db import connection
from django.test.utils import CaptureQueriesContext


@contextmanager
def queries(expected):
    """Asserts the block's query count. Savepoints, locks and wake-ups differ by database, so they are not counted."""
    with CaptureQueriesContext(connection) as made:
        yield
    statements = [str(one["sql"]) for one in made]
    own = [one for one in statements if not any(word in one for word in ("SAVEPOINT", "pg_advisory", "NOTIFY"))]
    assert len(own) == expected, "\n".join(one[:120] for one in own)
