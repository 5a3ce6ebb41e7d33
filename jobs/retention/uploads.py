"""Retention sources for uploads, and for the chunks of transfers that were never published."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from django.conf import settings
from django.utils import timezone

from jobs.models import Allocation, Job, Schedule, Submission, Upload
from jobs.outputs import space
from jobs.retention.sources import BATCH, GRACE, Item, RetentionSource
from jobs.states import UNFINISHED
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from pools.models import PoolVersion
from skyweb.base.database import writing
from skyweb.protocol import LIVE


class _Row(NamedTuple):
    id: int
    owner: int
    digest: str
    snapshot: str
    used_at: datetime


class Uploads(RetentionSource):
    """Finished uploads, by row id. Checking for an upload or launching with it resets its age.

    A chunk that an owner's uploads share counts for the one that goes last, so the sizes are what deleting frees.
    """

    def __init__(self) -> None:
        self._size = 0
        self._removable: list[Item] = []
        self._sizes: dict[tuple[Scope, tuple[str, ...]], list[int]] = {}  # From the last round, by what was measured.

    def refresh(self) -> Iterator[None]:
        needed = _needed()
        for start in range(0, len(digests := sorted(needed)), BATCH):
            with writing(wake=None):  # Keep a long job's uploads recent, so that it can be retried after it ends.
                Upload.objects.filter(digest__in=digests[start : start + BATCH]).update(used_at=timezone.now())
            yield
        (days, max_bytes), items, sizes = settings.KEEP["uploads"], [], {}
        rows = Upload.objects.order_by("owner", "-used_at", "-id").values_list(*_Row._fields)
        for owner_id, group in groupby(map(_Row._make, rows), attrgetter("owner")):
            own, scope = list(group), Scope.of_uploads(owner_id)
            key, own_sizes = (scope, tuple(row.snapshot for row in own)), [0] * len(own)
            # Measuring reads all the owner's manifests, so it is left out if no limit depends on it and none is due.
            if max_bytes or own[-1].used_at < timezone.now() - timedelta(days):
                own_sizes = sizes[key] = self._sizes.get(key) or list(chunks.own_sizes(scope, zip(key[1])))
                yield
            items += [(Item(row.used_at, row.id, size), row.digest) for row, size in zip(own, own_sizes, strict=True)]
        self._sizes, self._size = sizes, sum(item.size for item, _ in items)
        self._removable = sorted(item for item, digest in items if digest not in needed)

    def size(self) -> int:
        return self._size

    def oldest(self) -> list[Item]:
        return self._removable

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        # A launch checks for its uploads under the same write lock, so it cannot start to use one that is being
        # deleted.
        with writing(wake=None):
            needed, listed = _needed(), {item.key: item for item in items}
            rows = Upload.objects.filter(id__in=listed)
            due = [row for row in rows if row.digest not in needed and row.used_at == listed[row.id].at]
            Upload.objects.filter(id__in=[row.id for row in due]).delete()
            for scope in (scopes := {Scope.of_uploads(row.owner_id) for row in due}):
                with suppress(OSError):  # In case this process is killed before the sweep. The disk may be full.
                    scope.mark_unswept()
        for scope in scopes:
            _sweep(scope, GRACE)
        return sorted(listed[row.id] for row in due)


class Unpublished(RetentionSource):
    """Scopes that may hold chunks that no snapshot needs. Their size is known only once they have been swept."""

    def oldest(self) -> list[Item]:
        return sorted(Item(datetime.fromtimestamp(at, UTC), scope.name, 0) for scope, at in chunks.unswept())

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        grace = max(GRACE, timedelta(settings.KEEP["requests"][0]))
        swept = [item._replace(size=_sweep(Scope.named(item.key), grace)) for item in items]
        return [item for item in swept if item.size]


def _sweep(scope: Scope, grace: timedelta) -> int:
    if not scope.is_of_uploads:
        return space.sweep(scope.key)  # It knows which saves are under way.
    with scope.locked():
        snapshots = Upload.objects.filter(owner=scope.key).values_list("snapshot", flat=True)
        return chunks.sweep(scope, chunks.reachable(scope, snapshots), grace.total_seconds())


def _needed() -> set[str]:
    """Returns the digests that are in use. Any owner's copy may serve them."""
    unfinished = Job.objects.filter(status__in=UNFINISHED).values("submission")
    # Also keep the uploads of live allocations, because a callback can run after its job has ended.
    running = Allocation.objects.filter(observed__in=LIVE).values("job__submission")
    holders = (
        Submission.objects.filter(id__in=unfinished.union(running)),
        Schedule.objects.all(),
        PoolVersion.objects.filter(pool__removed_at=None),
    )
    found = chain.from_iterable(rows.values_list("uploads", flat=True).distinct() for rows in holders)
    return {digest for by_path in found for digest in by_path.values()}
