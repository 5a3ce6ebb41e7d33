"""Records on a worker why an array blames it."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0007_maintenance"),
    ]

    operations = [
        migrations.AddField(
            model_name="worker",
            name="blame",
            field=models.TextField(blank=True, help_text="Why an array keeps off the worker, or why it is broken."),
        ),
        migrations.AddField(
            model_name="worker",
            name="blamed_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="broken",
            field=models.BooleanField(default=False, help_text="It takes no job until it is put back."),
        ),
    ]
