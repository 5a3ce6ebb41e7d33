"""Adds error lines, and what an array's failures are grouped by. Earlier failures get a group, and no line."""

from typing import Any

import django.db.models.deletion
from django.db import migrations, models
from django.db.models import F, OuterRef, Subquery, Value
from django.db.models.functions import Cast, Coalesce, Concat


def fill(apps: Any, schema_editor: Any) -> None:
    failed = apps.get_model("jobs", "Job").objects.filter(status__startswith="FAILED")
    failed.exclude(cancel_requested_at=None).update(error_key=F("cancel_reason"))
    tasks = apps.get_model("jobs", "Task").objects.filter(job=OuterRef("id"))
    reasons = tasks.exclude(end_reason__in=["succeeded", "cancelled"]).order_by("stage").values("end_reason")
    nodes = (
        apps.get_model("jobs", "Allocation")
        .objects.filter(job=OuterRef("id"), attempt__number=F("task__attempt_count"))
        .exclude(task__end_reason__in=["succeeded", "cancelled"])
        .exclude(cause="exited", exit_code=0)
        .order_by("task__stage", F("ended_at").asc(nulls_first=True), "rank")
    )
    failed.filter(cancel_requested_at=None).update(
        error_key=Concat(Subquery(reasons[:1]), Value("-"), Cast("exit_code", models.CharField())),
        failed_on=Subquery(nodes.values("worker")[:1]),
    )


class Migration(migrations.Migration):
    dependencies = [("jobs", "0014_suspects"), ("pools", "0006_sandboxes")]

    operations = [
        migrations.AddField(
            model_name="allocation",
            name="timed_since",
            field=models.DateTimeField(blank=True, help_text="When a pool setup's time limit began.", null=True),
        ),
        migrations.AddField(
            model_name="allocation",
            name="error_line",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="error_key",
            field=models.CharField(
                blank=True, help_text="The same for jobs that failed in the same way.", max_length=40
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="error_line",
            field=models.TextField(blank=True, help_text="The line of the failed script's log that best says why."),
        ),
        migrations.AddField(
            model_name="job",
            name="failed_on",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="pools.worker",
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="error_line",
            field=models.TextField(blank=True, help_text="The line of the failed script's log that best says why."),
        ),
        migrations.AddField(
            model_name="task",
            name="failed_on",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="pools.worker",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                Coalesce("member_of", "submission", output_field=models.BigIntegerField()),
                models.F("ended_at"),
                condition=models.Q(
                    ("cancel_requested_at", None),
                    ("ended_at__isnull", False),
                    ("latest_try", None),
                    ("started_at__isnull", False),
                ),
                name="completions",
            ),
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
