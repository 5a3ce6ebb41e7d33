"""Puts the retries that were made before the upgrade in their arrays, and corrects the stored counts to match."""

from collections import Counter, defaultdict
from typing import Any

from django.db import migrations
from django.db.models import F

BATCH = 500
GROUP = ("status", "workspace_id", "owner_id", "pool_id")


def fill(apps: Any, schema_editor: Any) -> None:
    jobs = apps.get_model("jobs", "Job").objects
    array_of: dict[int, int | None] = {}  # By latest try. A chain's first job decides, so the order is by id.
    tries: defaultdict[int, set[int]] = defaultdict(set)
    earlier = jobs.filter(latest_try__isnull=False).order_by("id")
    for one, latest, submission, is_array in earlier.values_list(
        "id", "latest_try", "submission", "submission__is_array"
    ):
        if array := array_of.setdefault(latest, submission if is_array else None):
            tries[array] |= {one, latest}
    for array, found in tries.items():
        ids = sorted(found)
        for start in range(0, len(ids), BATCH):
            jobs.filter(id__in=ids[start : start + BATCH]).update(member_of=array)
    members = jobs.filter(member_of__isnull=False)
    # A rank could be retried twice at once. A try that has not ended stays a member, so that a cancel reaches it.
    members.filter(ended_at=None).update(latest_try=None)
    _correct_tallies(apps, members)


def _correct_tallies(apps: Any, members: Any) -> None:
    labels: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for label in apps.get_model("jobs", "Label").objects.filter(submission__in=members.values("submission")):
        if "=" not in label.key:
            labels[label.submission_id] += [("key", label.key), ("label", f"{label.key}={label.value}")]
    added: Counter[tuple[Any, ...]] = Counter()
    for job in members.iterator():
        array, group = job.member_of_id, tuple(getattr(job, name) for name in GROUP)
        if job.tallied and job.submission_id != array:
            added[array, "array", str(array), False, group] += 1
        if job.latest_try_id:
            facets = [("all", ""), ("name", job.name), ("array", str(array)), ("month", f"{job.submitted_at:%Y-%m}")]
            for facet, value in facets + labels[job.submission_id]:
                added[array, facet, value, True, group] += 1
    tallies = apps.get_model("jobs", "Tally").objects
    for (array, facet, value, superseded, group), number in added.items():
        key = {"facet": facet, "value": value, "superseded": superseded, **dict(zip(GROUP, group, strict=True))}
        if not tallies.filter(**key).update(jobs=F("jobs") + number):
            tallies.create(**key, jobs=number, oldest=array, newest=array)


class Migration(migrations.Migration):
    dependencies = [("jobs", "0008_fill_latest_tries")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
