"""Lets retention delete the `sky` client's `Request` rows and zips. Retention imports each app's `retention.py`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db.models.functions import Length
from django.utils import timezone

from jobs.retention.prune import SOURCES
from jobs.retention.sources import ROW_BYTES, Files, Item, RetentionSource
from skyweb.base.database import writing
from skyweb.skycompat.models import REQUEST_LIFETIME, Request


class Requests(RetentionSource):
    def oldest(self) -> list[Item]:
        removable = Request.objects.exclude(status=Request.Status.RUNNING, expires_at__gt=timezone.now())
        found = removable.values_list("id", "created_at", "expires_at", Length("text") + Length("packed_result"))
        # A long wait keeps postponing its row's `expires_at`, so count the row's age from the last time that it did.
        return sorted(
            Item(max(created, expires - REQUEST_LIFETIME), key, ROW_BYTES + size)
            for key, created, expires, size in found
        )

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        with writing(wake=None):
            Request.objects.filter(id__in=[item.key for item in items]).delete()
        return items


class ZipUploads(Files):
    def paths(self) -> Iterable[Path]:
        return settings.UPLOAD_DIR.glob("sky/*/*")

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        for item in (removed := super().remove(items)):
            with suppress(OSError):  # The folder is not empty if another user has uploaded the same zip.
                item.key.parent.rmdir()
        return removed


SOURCES["requests"] += [Requests(), ZipUploads()]
