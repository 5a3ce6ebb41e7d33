import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import pools.models.pools


def create_deployment(apps, schema_editor):
    """So that every backup has the receipt key."""
    apps.get_model("pools", "Deployment").objects.get_or_create(id=1)


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0002_default_pool"),
        ("users", "0002_default_workspace"),
    ]

    operations = [
        migrations.AddField(
            model_name="deployment",
            name="catching_up_since",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="deployment",
            name="receipt_key",
            field=models.CharField(default=pools.models.pools.new_receipt_key, editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="deployment",
            name="restored_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="jointoken",
            name="parent",
            field=models.ForeignKey(
                blank=True,
                help_text="The token that it ends with.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="join_tokens",
                to="users.token",
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="inherited",
            field=models.BooleanField(
                default=False, help_text="Its machine may still serve another copy of this server."
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="machine_name",
            field=models.CharField(blank=True, max_length=255),
        ),
        migrations.AddField(
            model_name="worker",
            name="unreported",
            field=models.BooleanField(default=False, help_text="It has yet to say what it ran after the backup."),
        ),
        migrations.CreateModel(
            name="ForeignMachine",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("infra", models.CharField(max_length=100)),
                ("host", models.CharField(max_length=255)),
                ("name", models.CharField(max_length=255)),
                ("found_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("removal_requested_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("infra", "host", "name"), name="one_foreign_machine")],
            },
        ),
        migrations.RunPython(create_deployment, migrations.RunPython.noop),
    ]
