"""Points each job that has been retried at its latest try."""

from typing import Any

from django.db import migrations
from django.db.models import F


def fill(apps: Any, schema_editor: Any) -> None:
    job = apps.get_model("jobs", "Job")
    # An edited rerun has `retry_of` too, but is not a try. A retry has the file and the flags of its original.
    same = ("rank", "submission__yaml", "submission__overrides_json", "submission__num_jobs")
    retries = job.objects.filter(retry_of__isnull=False, **{name: F(f"retry_of__{name}") for name in same})
    first: dict[int, int] = {}
    latest: dict[int, int] = {}
    for retry, original in retries.order_by("id").values_list("id", "retry_of"):
        first[retry] = first.setdefault(original, original)
        latest[first[retry]] = retry
    earlier = [job(id=one, latest_try_id=latest[head]) for one, head in first.items() if one != latest[head]]
    job.objects.bulk_update(earlier, ["latest_try"], batch_size=500)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0007_tries_and_snapshots")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
