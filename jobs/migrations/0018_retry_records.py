"""Records the files that a launch left out for their secrets, and the retries that a restore brought back."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0017_drop_manifests"),
    ]

    operations = [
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
    ]
