"""Adds the links between a job's tries, snapshots, and the tables that hold the rows from before snapshots."""

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0006_warning_keys"),
        ("pools", "0005_fill_worker_writers"),
        ("users", "0005_plain_help_texts"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="latest_try",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="jobs.job",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="origin",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="jobs.job",
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="ran_in",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="jobs.job",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("origin__isnull", False)), fields=["origin"], name="continued_jobs"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("latest_try__isnull", False)), fields=["latest_try"], name="earlier_tries"
            ),
        ),
        migrations.RemoveConstraint(
            model_name="tally",
            name="one_tally",
        ),
        migrations.AddField(
            model_name="job",
            name="member_of",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="jobs.submission",
            ),
        ),
        migrations.AddField(
            model_name="tally",
            name="superseded",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("member_of__isnull", False)),
                fields=["member_of", "status", "tallied", "submission", "latest_try"],
                name="retried_members",
            ),
        ),
        migrations.AddConstraint(
            model_name="tally",
            constraint=models.UniqueConstraint(
                fields=("facet", "value", "status", "workspace", "owner", "pool", "superseded"), name="one_tally"
            ),
        ),
        migrations.AddField(
            model_name="upload",
            name="snapshot",
            field=models.CharField(
                default="", help_text="Equal to the digest, unless it came as a tar.", max_length=64
            ),
        ),
        migrations.AddField(
            model_name="upload",
            name="used_at",
            field=models.DateTimeField(
                default=django.utils.timezone.now, help_text="Retention counts its age from this time."
            ),
        ),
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
        migrations.CreateModel(
            name="OldOutput",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("manifest", models.TextField()),
                ("attempt", models.PositiveIntegerField(blank=True, null=True)),
                ("saved_at", models.DateTimeField()),
                (
                    "task",
                    models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="jobs.task"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="OldUpload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(db_index=True, max_length=64)),
                ("created_at", models.DateTimeField()),
                (
                    "owner",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="UnsavedOutput",
            fields=[
                (
                    "allocation",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="jobs.allocation",
                    ),
                ),
                ("path", models.TextField(help_text="The folder on the worker.")),
                ("size", models.PositiveBigIntegerField(help_text="Bytes.")),
                (
                    "why",
                    models.TextField(
                        blank=True, help_text="Why the latest save failed. Empty if it has only not finished."
                    ),
                ),
                ("since", models.DateTimeField()),
                (
                    "rented",
                    models.BooleanField(
                        default=False, help_text="The machine costs money, or is part of a shared cluster."
                    ),
                ),
                (
                    "hourly_cost",
                    models.FloatField(blank=True, help_text="US dollars, for a rented machine.", null=True),
                ),
                ("quoted", models.TextField(blank=True, editable=False)),
                (
                    "outcome",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("saved", "Saved"),
                            ("discarded", "Discarded"),
                            ("unwanted", "Unwanted"),
                            ("expired", "Expired"),
                            ("lost", "Lost"),
                        ],
                        help_text="Empty while the output is kept.",
                        max_length=10,
                    ),
                ),
                (
                    "awaited_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="The retry that waits for the save.",
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="jobs.job",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="unsaved_outputs", to="jobs.job"
                    ),
                ),
                (
                    "worker",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="unsaved_outputs",
                        to="pools.worker",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(condition=models.Q(("outcome", "")), fields=["worker"], name="kept_outputs")],
            },
        ),
        migrations.CreateModel(
            name="GangSave",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "lineage",
                    models.PositiveBigIntegerField(db_index=True, help_text="The job whose folder has the chunks."),
                ),
                ("attempt", models.PositiveIntegerField()),
                ("state", models.JSONField()),
                (
                    "task",
                    models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="jobs.task"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RestoredRetry",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="jobs.job",
                    ),
                ),
                ("earlier_tries", models.JSONField()),
                ("task_ids", models.JSONField()),
            ],
        ),
        migrations.AddField(
            model_name="submission",
            name="secret_files",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="output",
            name="behind",
            field=models.JSONField(
                blank=True,
                default=dict,
                help_text="The bytes, by allocation, of a last save under way or of a failed save.",
            ),
        ),
        migrations.AlterField(
            model_name="unsavedoutput",
            name="path",
            field=models.TextField(blank=True, help_text="The folder on the worker, once its allocation has ended."),
        ),
    ]
