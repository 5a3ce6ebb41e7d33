"""Records where a volume's files were found, which jobs have followed it, and whose secrets a version has kept."""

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
        migrations.AddField(
            model_name="volume",
            name="redirected_up_to",
            field=models.BigIntegerField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="secrets_from",
            field=models.JSONField(default=list, editable=False),
        ),
    ]
