import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0001_initial"),
        ("pools", "0002_default_pool"),
    ]

    operations = [
        migrations.AddField(
            model_name="schedule",
            name="active_since",
            field=models.DateTimeField(blank=True, help_text="When it was made or last resumed.", null=True),
        ),
        migrations.AddField(
            model_name="schedule",
            name="owners",
            field=models.JSONField(blank=True, default=dict),
        ),
        migrations.AddField(
            model_name="schedule",
            name="planned_at",
            field=models.DateTimeField(
                default=django.utils.timezone.now, help_text="When its next time was worked out."
            ),
        ),
        migrations.AddField(
            model_name="schedule",
            name="pool",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="pools.pool",
            ),
        ),
        migrations.AddField(
            model_name="submission",
            name="pool",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="pools.pool",
            ),
        ),
        migrations.AlterField(
            model_name="submission",
            name="git_commit",
            field=models.CharField(
                blank=True,
                help_text="With `-dirty` the tree had changes; with `-unverified` it may have had.",
                max_length=100,
            ),
        ),
    ]
