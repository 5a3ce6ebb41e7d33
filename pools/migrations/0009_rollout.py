from django.db import migrations, models
from django.db.models import F, OuterRef, Q, Subquery


def fill(apps, schema_editor):
    """`serves_up_to` stays null in replaced versions, because it is not known when the queued jobs were launched."""
    pools, versions = apps.get_model("pools", "Pool").objects, apps.get_model("pools", "PoolVersion").objects
    number = Subquery(versions.filter(id=OuterRef("version_id")).values("number"))
    pools.exclude(version=None).update(highest_version=number)
    replaced = versions.filter(number__lt=F("pool__version__number"))
    failed = Q(number__lt=F("pool__serving_version__number"), failures__gt=0)
    untested = Q(number__gt=F("pool__serving_version__number")) | Q(pool__serving_version=None)
    replaced.filter(failed | untested).update(fate="skipped")


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0008_suspects"),
    ]

    operations = [
        migrations.AddField(
            model_name="pool",
            name="version_since",
            field=models.DateTimeField(blank=True, help_text="When `version` was last changed.", null=True),
        ),
        migrations.AddField(
            model_name="pool",
            name="highest_version",
            field=models.PositiveIntegerField(default=0, help_text="The highest number of the pool's versions."),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="fate",
            field=models.CharField(
                blank=True, choices=[("skipped", "Skipped"), ("abandoned", "Abandoned")], max_length=10
            ),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="health_check",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="health_interval",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="last_failure",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="poolversion",
            name="serves_up_to",
            field=models.PositiveIntegerField(
                blank=True,
                help_text="Its workers take the jobs that were launched up to this version, or none.",
                null=True,
            ),
        ),
        migrations.RunPython(fill, migrations.RunPython.noop),
    ]
