"""Stored counts and names of ended jobs. jobs/listing/counts.py writes them, and jobs/listing/search.py reads them."""

from django.db import models

from jobs.states import Status
from pools.models import Pool
from users.models import User, Workspace


class Tally(models.Model):
    """The number of ended jobs that share the same facet value, status, workspace, owner and pool."""

    class Facet(models.TextChoices):
        """The job list filter that a tally counts for, besides status, workspace, owner and pool."""

        ALL = "all"
        NAME = "name"
        ARRAY = "array"  # The value is the array's number.
        KEY = "key"  # The value is a label's key.
        LABEL = "label"  # The value is KEY=VALUE.
        MONTH = "month"  # The value is the month of submission, in UTC, such as 2026-03.

    facet = models.CharField(max_length=5, choices=Facet)
    value = models.TextField(blank=True)
    status = models.CharField(max_length=20, choices=Status)
    workspace = models.ForeignKey(Workspace, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)
    owner = models.ForeignKey(User, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)
    pool = models.ForeignKey(Pool, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)

    # A superseded row counts the earlier tries of arrays' members, from the moment of the retry. Those jobs are in the
    # other counts too, so a count of latest tries subtracts these rows.
    superseded = models.BooleanField(default=False)

    jobs = models.PositiveBigIntegerField()
    # The lowest and highest submission ids among the counted jobs. A job list searches only that range of ids.
    oldest = models.PositiveBigIntegerField()
    newest = models.PositiveBigIntegerField()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["facet", "value", "status", "workspace", "owner", "pool", "superseded"], name="one_tally"
            )
        ]


class NameList(models.Model):
    """The job names that were new in one batch of jobs added to the tallies. Searches by name read these rows.

    The names share a row because a substring search reads a few long rows much faster than many short ones.
    """

    names = models.TextField(help_text="One name on each line.")
    lowered = models.TextField()  # `names` in lower case.
