"""Adds an index of the jobs that are on hold."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0016_schedule_edits")]

    operations = [
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("held", True)),
                fields=["status", "submission", "member_of", "held"],
                name="held_jobs",
            ),
        ),
    ]
