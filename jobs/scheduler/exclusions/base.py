"""What each source of exclusions returns."""

from typing import NamedTuple


class Exclusion(NamedTuple):
    """Workers that may not take a shape's tasks now, for one cause."""

    worker_ids: frozenset[int]
    note: str  # Whole sentences, which are added to the shape's wait reason.
    obstacle: str  # A clause about one of the workers, for `skyweb jobs why`, such as "it runs an older version".
