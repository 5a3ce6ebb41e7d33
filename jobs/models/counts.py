"""Sums of the jobs that have ended, which jobs/listing/counts.py keeps and jobs/listing/search.py reads."""

from django.db import models

from jobs.states import Status
from pools.models import Pool
from users.models import User, Workspace


class Tally(models.Model):
    """How many tallied jobs are alike in all that a list can filter them by."""

    class Facet(models.TextChoices):
        ALL = "all"
        NAME = "name"
        ARRAY = "array"  # The value is the submission's id.
        KEY = "key"  # Of a label.
        LABEL = "label"  # The value is KEY=VALUE.
        MONTH = "month"  # Of submission, in UTC, as in 2026-03.

    facet = models.CharField(max_length=5, choices=Facet)
    value = models.TextField(blank=True)
    status = models.CharField(max_length=20, choices=Status)
    workspace = models.ForeignKey(Workspace, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)
    owner = models.ForeignKey(User, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)
    pool = models.ForeignKey(Pool, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)

    jobs = models.PositiveBigIntegerField()
    # The ids of their first and last submissions, between which a page looks for them.
    oldest = models.PositiveBigIntegerField()
    newest = models.PositiveBigIntegerField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["facet", "value", "status", "workspace", "owner", "pool"], name="one_tally")
        ]


class NameList(models.Model):
    """The names that one round of tallying met for the first time. A search reads long rows far faster than many."""

    names = models.TextField(help_text="A line for each.")
    lowered = models.TextField()
