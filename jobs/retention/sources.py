"""The interface of a retention source, and the sources for data that belongs to no single job."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from django.conf import settings

from skyweb.base.database import writing

BATCH = 200
# Data newer than this is never deleted: a launch may be about to use it, or a user to read it.
GRACE = timedelta(hours=1)
ROW_BYTES = 200  # The assumed size of one database row, including its indexes.


class Item(NamedTuple):
    at: datetime  # The time from which the item's age is counted.
    key: Any
    size: int


class RetentionSource:
    """A collection of items that retention can measure and delete."""

    def refresh(self) -> Iterable[None]:
        """Updates any stored sizes before retention deletes. Yields between batches, so that the caller can pause."""
        return ()

    def size(self) -> int:
        return sum(item.size for item in self.oldest())

    def oldest(self) -> Iterable[Item]:
        """Returns the items that may be deleted, oldest first."""
        raise NotImplementedError

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        """Deletes the items, except any that have come into use since `oldest()` listed them. Returns those deleted."""
        raise NotImplementedError


class Rows(RetentionSource):
    """The rows of an append-only table that has an `at` timestamp."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def size(self) -> int:
        return self.model.objects.count() * ROW_BYTES

    def oldest(self) -> Iterator[Item]:
        last = 0
        while page := list(self.model.objects.filter(id__gt=last).order_by("id").values_list("at", "id")[:BATCH]):
            yield from (Item(at, key, ROW_BYTES) for at, key in page)
            last = page[-1][1]

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        with writing(wake=None):
            self.model.objects.filter(id__in=[item.key for item in items]).delete()
        return items


class Files(RetentionSource):
    """Files or folders. Their age is counted from their modification time."""

    def paths(self) -> Iterable[Path]:
        raise NotImplementedError

    def oldest(self) -> list[Item]:
        return sorted(filter(None, map(_item_at, self.paths())))

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        items = [item for item in items if _item_at(item.key) == item]
        for item in items:
            shutil.rmtree(item.key, ignore_errors=True) if item.key.is_dir() else item.key.unlink(missing_ok=True)
        return items


class HalfSentUploads(Files):
    def paths(self) -> Iterable[Path]:
        return settings.UPLOAD_DIR.glob(f"{'?' * 64}-*")


def _item_at(path: Path) -> Item | None:
    with suppress(FileNotFoundError):
        size = sum(one.stat().st_size for one in (path.rglob("*") if path.is_dir() else [path]))
        return Item(datetime.fromtimestamp(path.stat().st_mtime, UTC), path, size)
    return None
