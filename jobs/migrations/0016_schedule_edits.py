"""Records who last edited a schedule, the request that made it, and why its last launch was refused."""

from typing import Any

from django.db import migrations, models


def fill(apps: Any, schema_editor: Any) -> None:
    for schedule in apps.get_model("jobs", "Schedule").objects.only("id"):
        run = schedule.runs.filter(outcome__in=["LAUNCHED", "REFUSED"]).order_by("id").last()
        if run and run.outcome == "REFUSED":
            schedule.refusal, schedule.refused_at = run.message, run.due_at
            schedule.save(update_fields=["refusal", "refused_at"])


class Migration(migrations.Migration):
    dependencies = [("jobs", "0015_progress")]

    operations = [
        migrations.AddField(
            model_name="schedule",
            name="edited_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="edited_by",
            field=models.CharField(blank=True, max_length=150),
        ),
        migrations.AddField(
            model_name="schedule",
            name="fingerprint",
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.AddField(
            model_name="schedule",
            name="idempotency_key",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.AddField(
            model_name="schedule",
            name="refusal",
            field=models.TextField(
                blank=True, help_text="Why. Empty once a run is launched, or what it runs is edited."
            ),
        ),
        migrations.AddField(
            model_name="schedule",
            name="refused_at",
            field=models.DateTimeField(blank=True, help_text="When a run was last refused.", null=True),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="active_since",
            field=models.DateTimeField(
                blank=True, help_text="When the schedule was created, or last resumed or given new times.", null=True
            ),
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
