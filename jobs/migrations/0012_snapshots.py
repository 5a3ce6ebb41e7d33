"""Adds the snapshots of outputs, and the quota for outputs."""

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0011_upload_snapshots"),
    ]

    operations = [
        migrations.AddField(
            model_name="limit",
            name="max_output_gib",
            field=models.FloatField(blank=True, null=True, verbose_name="max output GiB"),
        ),
        migrations.AddField(
            model_name="output",
            name="deleted_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="output",
            name="progress",
            field=models.JSONField(blank=True, default=dict, help_text="Of long saves and restores, by allocation."),
        ),
        migrations.CreateModel(
            name="Snapshot",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "lineage",
                    models.PositiveBigIntegerField(db_index=True, help_text="The job whose folder has the chunks."),
                ),
                ("attempt", models.PositiveIntegerField(blank=True, null=True)),
                (
                    "carried_from",
                    models.PositiveBigIntegerField(
                        blank=True, help_text="The earlier try that saved it, if a retry carried it over.", null=True
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("requested", "requested"),
                            ("settled", "settled"),
                            ("mid-work", "mid-work"),
                            ("final", "final"),
                            ("unfinished", "unfinished"),
                        ],
                        max_length=16,
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                (
                    "with_newer_logs",
                    models.CharField(
                        blank=True,
                        help_text="The digest of the same files, with the logs of a later snapshot.",
                        max_length=64,
                    ),
                ),
                ("size", models.PositiveBigIntegerField(help_text="Of its files, in bytes.")),
                ("files", models.PositiveIntegerField(help_text="Files and links.")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "task",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="snapshots", to="jobs.task"
                    ),
                ),
            ],
        ),
    ]
