"""Moves what a worker's shared fields held into the fields that replace them, and gives provider events their keys."""

import hashlib
import re

from django.db import migrations
from django.db.models import F

AT_LIMIT = re.compile(r"(\S+/\S+) is at its limit of [0-9]")


def fill(apps, schema_editor):
    Worker, PoolEvent = apps.get_model("pools", "Worker"), apps.get_model("pools", "PoolEvent")
    # A joined worker keeps its `notice`, `fault` and `evict_at`, which have the same effect whoever reported them.
    not_joined = Worker.objects.filter(token_digest=None).exclude(infra="")
    not_joined.update(join_wait_since=F("last_seen"), start_notice=F("notice"), offered_abilities=F("abilities"))
    not_joined.update(notice="", abilities=[])

    for worker_id, error in (
        not_joined.filter(machine_state="").exclude(machine_error="").values_list("id", "machine_error")
    ):
        full_infra = sorted(set(AT_LIMIT.findall(error)))
        waiting_for = "limit" if full_infra else "capacity"
        Worker.objects.filter(id=worker_id).update(waiting_for=waiting_for, full_infra=full_infra)

    # Only a worker whose machine may still exist can have the same error again.
    events = PoolEvent.objects.filter(worker__isnull=False).exclude(worker__machine_state="gone")
    for event_id, name, message in list(events.values_list("id", "worker__name", "message")):
        if message.startswith(start := f"Worker {name}: "):
            text = message.removeprefix(start).partition("\n")[0]
            PoolEvent.objects.filter(id=event_id).update(key=hashlib.sha256(text.encode()).hexdigest()[:32])


class Migration(migrations.Migration):
    dependencies = [("pools", "0004_worker_writers")]

    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
