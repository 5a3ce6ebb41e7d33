"""Finds the pool that each stored name meant when it was given, which may not be the one that has the name now."""

import base64
from datetime import UTC, datetime
from typing import Any

from cryptography.fernet import InvalidToken
from django.conf import settings
from django.db import migrations
from django.db.models import F, OuterRef, Q, Subquery

from users.encryption import unseal


def fill(apps: Any, schema_editor: Any) -> None:
    submissions, jobs = apps.get_model("jobs", "Submission").objects, apps.get_model("jobs", "Job").objects
    named = submissions.exclude(named_pool="")
    named.update(pool=Subquery(jobs.filter(submission=OuterRef("id")).values("pool")[:1]))

    # A run or a retry may have gone to another's pool already. A retry of that must not go there again.
    for schedule in apps.get_model("jobs", "Schedule").objects.iterator():
        _fill_schedule(apps, schedule)
        targets = list(schedule.runs.exclude(target="").values_list("target", flat=True))
        job_ids = [target for target in targets if not target.startswith("A")]
        arrays = [target[1:] for target in targets if target.startswith("A")]
        runs = Q(id__in=arrays) | Q(id__in=jobs.filter(id__in=job_ids).values("submission"))
        if schedule.pool_id:
            named.filter(runs).update(pool=schedule.pool_id)
    retries = jobs.filter(submission__in=named, retry_of__submission__named_pool=F("submission__named_pool"))
    for retry, original in sorted(set(retries.values_list("submission", "retry_of__submission"))):
        submissions.filter(id=retry).update(pool=submissions.values_list("pool", flat=True).get(id=original))


def _fill_schedule(apps: Any, schedule: Any) -> None:
    # If it is in the future, the next time is worked out again. That mends one which a wrong clock has left.
    schedule.planned_at = schedule.next_at or schedule.planned_at
    try:
        launch = unseal(schedule.sealed_launch) if settings.ENCRYPTION_KEY_FILE.exists() else None
    except (InvalidToken, ValueError):
        launch = None  # If the key comes back, a schedule that names a pool is refused, and one that does not runs.
    if launch:
        # A Fernet token has the second of its making in bytes 1 to 8, and keeps it when the key is rotated.
        second = int.from_bytes(base64.urlsafe_b64decode(schedule.sealed_launch)[1:9], "big")
        schedule.active_since = made = datetime.fromtimestamp(second, UTC)
        # The oldest that had not been removed by then. In a doubt that is a removed one, which takes no job.
        pools = apps.get_model("pools", "Pool").objects.filter(name=launch["pool"] or "")
        schedule.pool = pools.exclude(removed_at__lt=made).order_by("id").first()
    schedule.save()


class Migration(migrations.Migration):
    dependencies = [("jobs", "0002_hold_pools")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
