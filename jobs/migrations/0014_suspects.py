"""Adds the table of the workers on which an array keeps failing."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0013_startup_and_warmth"),
        ("pools", "0006_sandboxes"),
    ]

    operations = [
        migrations.CreateModel(
            name="Suspicion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("stage", models.PositiveIntegerField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("failed_at", models.DateTimeField(help_text="The time of the latest failure.")),
                (
                    "longest_failure",
                    models.FloatField(default=0, help_text="The most seconds that a failed attempt ran for."),
                ),
                (
                    "peer_successes",
                    models.PositiveIntegerField(default=0, help_text="On other workers, since the latest failure."),
                ),
                (
                    "probes",
                    models.PositiveIntegerField(default=0, help_text="How many more members have been tried there."),
                ),
                (
                    "probed_at",
                    models.DateTimeField(blank=True, help_text="Set while a probe runs.", null=True),
                ),
                (
                    "confirmed",
                    models.BooleanField(default=False, help_text="It failed again after other workers had succeeded."),
                ),
                (
                    "blamed_on",
                    models.CharField(
                        blank=True,
                        choices=[("peers", "Peers"), ("health", "Health")],
                        help_text="Set once the fault is known to be the worker's.",
                        max_length=10,
                    ),
                ),
                (
                    "array",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="suspicions",
                        to="jobs.submission",
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="pools.worker"),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("array", "stage", "worker"), name="one_suspicion_per_worker")
                ],
            },
        ),
    ]
