"""Records when each secret was first stored. That is not known for the existing ones, so they get null."""

from django.db import migrations, models
from django.utils import timezone


class Migration(migrations.Migration):
    dependencies = [("users", "0005_plain_help_texts")]
    operations = [
        migrations.AddField("secret", "created_at", models.DateTimeField(editable=False, null=True)),
        migrations.AlterField(
            "secret", "created_at", models.DateTimeField(default=timezone.now, editable=False, null=True)
        ),
    ]
