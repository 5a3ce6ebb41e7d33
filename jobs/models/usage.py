"""Prices, and the usage and cost totals that jobs/usage/meter.py maintains."""

from django.db import models
from django.db.models import Q

from jobs.models.jobs import Job
from pools.models import Pool, Worker
from users.models import User, Workspace


class Price(models.Model):
    """The price of an infra's, a pool's or one worker's machines from `since` on. Each change adds a row."""

    infra = models.CharField(max_length=100, blank=True)
    pool = models.ForeignKey(Pool, models.CASCADE, null=True, blank=True, related_name="+")
    worker = models.ForeignKey(Worker, models.CASCADE, null=True, blank=True, related_name="+")
    hourly = models.FloatField(null=True, blank=True, help_text="US dollars. Empty removes the earlier price.")
    per_gpu = models.BooleanField(default=False, help_text="The price is for each GPU, instead of each worker.")
    since = models.DateTimeField()

    def __str__(self) -> str:
        if self.worker:
            return f"worker {self.worker} of pool {self.worker.pool}"
        return f"pool {self.pool}" if self.pool else f"infra {self.infra}"


class Meter(models.Model):
    """The time up to which one worker's use has been added to the hourly `Usage` rows."""

    worker = models.OneToOneField(Worker, models.CASCADE, primary_key=True, related_name="+")
    until = models.DateTimeField(null=True)
    last_allocation = models.PositiveBigIntegerField(default=0)
    # The ids of the allocations that have been read (those up to `last_allocation`) but had not ended by `until`, so
    # that the next reading must include them again.
    open_allocations = models.JSONField(default=list)
    closed = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["worker"], condition=Q(closed=False), name="open_meters")]


class Usage(models.Model):
    """One hour's use and cost for jobs with the same workspace, user, pool and labels, or for a pool's idle time."""

    hour = models.DateTimeField(db_index=True)
    workspace = models.ForeignKey(Workspace, models.SET_NULL, null=True, related_name="+", db_index=False)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+", db_index=False)
    pool = models.CharField(max_length=100, help_text="The pool's name, or the infra for a job pool.")
    labels = models.TextField(help_text="JSON, with sorted keys.")
    idle = models.BooleanField()
    gpu_hours = models.FloatField(default=0)
    cpu_hours = models.FloatField(default=0)
    cost = models.FloatField(null=True, blank=True, help_text="US dollars. Empty when nothing had a price.")

    class Meta:
        verbose_name_plural = "usage"

    def __str__(self) -> str:
        return f"usage {self.pk}"


class JobCost(models.Model):
    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    cost = models.FloatField()
