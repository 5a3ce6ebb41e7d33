"""Drops the columns that held an output before snapshots."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0010_fill_old_files"),
    ]

    operations = [
        migrations.RemoveField(
            model_name="output",
            name="attempt",
        ),
        migrations.RemoveField(
            model_name="output",
            name="manifest",
        ),
        migrations.RemoveField(
            model_name="output",
            name="saved_at",
        ),
        migrations.AlterField(
            model_name="output",
            name="size",
            field=models.PositiveBigIntegerField(default=0, help_text="The bytes that its snapshots take on disk."),
        ),
        migrations.AlterField(
            model_name="upload",
            name="snapshot",
            field=models.CharField(help_text="Equal to the digest, unless it came as a tar.", max_length=64),
        ),
    ]
