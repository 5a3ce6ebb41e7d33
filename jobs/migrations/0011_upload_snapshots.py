"""Adds the snapshots of outputs, and the quota for outputs."""

import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0010_fill_retried_members"),
    ]

    operations = [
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
    ]
