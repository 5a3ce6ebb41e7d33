"""What the `sky` client's calls leave behind. jobs/retention finds this module by its name."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db.models.functions import Length
from django.utils import timezone

from jobs.retention.prune import SOURCES
from jobs.retention.sources import ROW_BYTES, Files, Item, RetentionSource
from skyweb.base.database import writing
from skyweb.skycompat.models import KEPT, Request


class Requests(RetentionSource):
    def oldest(self) -> list[Item]:
        over = Request.objects.exclude(status=Request.Status.RUNNING, expires_at__gt=timezone.now())
        found = over.values_list("id", "created_at", "expires_at", Length("text") + Length("packed_result"))
        # A long wait is renewed, and its age counts from then.
        return sorted(Item(max(made, expires - KEPT), key, ROW_BYTES + size) for key, made, expires, size in found)

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        with writing(wake=None):
            Request.objects.filter(id__in=[item.key for item in items]).delete()
        return items


class Zips(Files):
    def paths(self) -> Iterable[Path]:
        return settings.UPLOAD_DIR.glob("sky/*/*")

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        for item in (removed := super().remove(items)):
            with suppress(OSError):  # Another user may have sent the same.
                item.key.parent.rmdir()
        return removed


SOURCES["requests"] += [Requests(), Zips()]
