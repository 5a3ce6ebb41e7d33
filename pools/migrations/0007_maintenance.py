"""Adds drains, and gives each worker that is drained already one of its own."""

import django.db.models.deletion
import django.db.models.functions.comparison
import django.utils.timezone
from django.db import migrations, models


def fill(apps, schema_editor):
    Worker, Drain = apps.get_model("pools", "Worker"), apps.get_model("pools", "Drain")
    for worker in Worker.objects.exclude(state="gone").exclude(drained_at=None):
        host = worker.host if worker.infra not in ("", "local") and not worker.offer else ""
        terms = {"host": host, "starts_at": worker.drained_at, "created_at": worker.drained_at}
        Drain.objects.create(pool_id=worker.pool_id, worker=worker, in_force=True, evict=worker.evict, **terms)


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0006_sandboxes"),
    ]

    operations = [
        migrations.AddField(
            model_name="worker",
            name="drain_reason",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="emptied",
            field=models.BooleanField(
                default=False, help_text="It is drained, runs nothing and holds no unsaved output."
            ),
        ),
        migrations.CreateModel(
            name="Drain",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "host",
                    models.CharField(
                        blank=True,
                        help_text="The worker's SSH host. The pool's other workers on it are drained too.",
                        max_length=255,
                    ),
                ),
                ("starts_at", models.DateTimeField()),
                ("in_force", models.BooleanField(default=False)),
                ("evict", models.BooleanField(default=True, help_text="Running jobs are stopped, and queued again.")),
                ("reason", models.CharField(blank=True, max_length=200)),
                ("actor", models.CharField(blank=True, max_length=150)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "pool",
                    models.ForeignKey(
                        blank=True,
                        help_text="Empty for all pools.",
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="drains",
                        to="pools.pool",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        blank=True,
                        help_text="Empty for all workers.",
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="pools.worker",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        django.db.models.functions.comparison.Coalesce("pool", 0),
                        django.db.models.functions.comparison.Coalesce("worker", 0),
                        name="one_drain_per_scope",
                    )
                ],
            },
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
