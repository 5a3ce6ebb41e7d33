"""Records which other worker has a volume's files."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0009_rollout"),
    ]

    operations = [
        migrations.AddField(
            model_name="volume",
            name="found_on",
            field=models.ForeignKey(
                blank=True,
                help_text="Another worker that has its files. The volume moves there once it is lost.",
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="pools.worker",
            ),
        ),
    ]
