"""Lets a retry take the place of an array's member."""

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0008_fill_latest_tries"),
        ("pools", "0005_fill_worker_writers"),
        ("users", "0005_plain_help_texts"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="tally",
            name="one_tally",
        ),
        migrations.AddField(
            model_name="job",
            name="member_of",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="jobs.submission",
            ),
        ),
        migrations.AddField(
            model_name="tally",
            name="superseded",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("member_of__isnull", False)),
                fields=["member_of", "status", "tallied", "submission", "latest_try"],
                name="retried_members",
            ),
        ),
        migrations.AddConstraint(
            model_name="tally",
            constraint=models.UniqueConstraint(
                fields=("facet", "value", "status", "workspace", "owner", "pool", "superseded"), name="one_tally"
            ),
        ),
    ]
