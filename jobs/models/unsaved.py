"""The record of an output that could not be saved, and so is still on its worker."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import models
from django.db.models import Q

from jobs.models.attempts import Allocation
from jobs.models.jobs import Job
from pools.models import Worker
from skyweb.sizes import size_text


class UnsavedQuerySet(models.QuerySet["UnsavedOutput"]):
    def kept(self) -> "UnsavedQuerySet":
        """The outputs that are on their workers now."""
        return self.filter(outcome="")

    def in_place(self) -> "UnsavedQuerySet":
        """The kept outputs that are still in their jobs' folders, because their agents have not reported an end."""
        return self.kept().filter(path="")


class UnsavedOutput(models.Model):
    """The deadlines are not stored, so that an admin can extend them by changing the settings."""

    class Outcome(models.TextChoices):
        SAVED = "saved"
        DISCARDED = "discarded"
        UNWANTED = "unwanted"  # A later attempt has started, or the job's outputs were deleted.
        EXPIRED = "expired"
        LOST = "lost"  # The worker is gone, or no longer has the folder.

    allocation = models.OneToOneField(Allocation, models.CASCADE, primary_key=True, related_name="+")
    job = models.ForeignKey(Job, models.CASCADE, related_name="unsaved_outputs")
    worker = models.ForeignKey(Worker, models.PROTECT, related_name="unsaved_outputs", db_index=False)
    path = models.TextField(blank=True, help_text="The folder on the worker, once its allocation has ended.")
    size = models.PositiveBigIntegerField(help_text="Bytes.")
    why = models.TextField(blank=True, help_text="Why the latest save failed. Empty if it has only not finished.")
    since = models.DateTimeField()
    rented = models.BooleanField(default=False, help_text="The machine costs money, or is part of a shared cluster.")
    hourly_cost = models.FloatField(null=True, blank=True, help_text="US dollars, for a rented machine.")
    awaited_by = models.ForeignKey(
        Job, models.SET_NULL, null=True, blank=True, related_name="+", help_text="The retry that waits for the save."
    )
    # The sentence that was added to the job's `failure_reason`. It is replaced once the output is no longer kept.
    quoted = models.TextField(blank=True, editable=False)
    outcome = models.CharField(max_length=10, choices=Outcome, blank=True, help_text="Empty while the output is kept.")

    objects = UnsavedQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(fields=["worker"], condition=Q(outcome=""), name="kept_outputs")]

    def __str__(self) -> str:
        return f"unsaved output of job {self.job_id}"

    @property
    def kept_until(self) -> datetime:
        return self.since + timedelta(seconds=settings.UNSAVED_KEPT)

    @property
    def worker_kept_until(self) -> datetime:
        """Until when the output keeps its worker from being removed."""
        return self.since + timedelta(seconds=settings.UNSAVED_MACHINE_KEPT if self.rented else settings.UNSAVED_KEPT)

    @property
    def machine_kept_until(self) -> datetime | None:
        """For a rented machine, `worker_kept_until`, or the time at which its cluster or cloud ends it if sooner."""
        return min(self.worker_kept_until, self.worker.effective_evict_at or self.kept_until) if self.rented else None

    @property
    def max_cost(self) -> float | None:
        """What it costs, in US dollars, to keep the machine until `worker_kept_until`."""
        return self.hourly_cost and round(self.hourly_cost * settings.UNSAVED_MACHINE_KEPT / 3600, 2)

    @property
    def terms(self) -> str:
        """Says where the output is, until when, and what that costs."""
        size = f" ({size_text(self.size)})" if self.size else ""
        where = f"The output{size} is kept on worker {self.worker}"
        if not (until := self.machine_kept_until):
            return f"{where} until {_utc(self.kept_until)}."
        cost = f" That costs ${self.hourly_cost:.2f} an hour, up to ${self.max_cost:.2f}." if self.hourly_cost else ""
        spot = " A spot machine can be taken back sooner." if self.worker.spot else ""
        return f"{where}, whose machine is kept for it until {_utc(until)}.{cost}{spot}"

    @property
    def notice(self) -> str:
        """All that the job's owner needs to know."""
        state = f"Not saved yet: {self.why}." if self.why else "The last save is still under way."
        if not self.path:
            return f"{state} {self.terms}"
        return (
            f"{state} {self.terms} The worker keeps trying to save it from {self.path}."
            f" `skyweb jobs outputs {self.job_id} --delete` discards it, and the job's snapshots."
        )


def _utc(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
