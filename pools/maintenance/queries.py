"""Plain SQL that reads the drains, which every scheduler pass does."""

from pools.models import Drain
from skyweb.base.db import sql


def all_drains() -> list[Drain]:
    return sql.select(Drain, "TRUE ORDER BY id")
