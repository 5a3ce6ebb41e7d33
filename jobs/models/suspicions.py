"""The workers on which an array's members keep failing. jobs/planner/suspicion.py has the rules."""

from django.db import models

from jobs.models.submissions import Submission
from pools.models import Worker


class Suspicion(models.Model):
    """The failures in a row of one task of an array on one worker. A success there deletes it, unless it is blamed."""

    class Evidence(models.TextChoices):
        PEERS = "peers"  # The members fail there, and succeed on other workers.
        HEALTH = "health"  # The worker's health script fails too. The blame ends when the script passes.

    array = models.ForeignKey(Submission, models.CASCADE, related_name="suspicions", db_index=False)
    stage = models.PositiveIntegerField(default=0)
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="+")
    failures = models.PositiveIntegerField(default=0)
    failed_at = models.DateTimeField(help_text="The time of the latest failure.")
    longest_failure = models.FloatField(default=0, help_text="The most seconds that a failed attempt ran for.")
    peer_successes = models.PositiveIntegerField(default=0, help_text="On other workers, since the latest failure.")
    probes = models.PositiveIntegerField(default=0, help_text="How many more members have been tried there.")
    probed_at = models.DateTimeField(null=True, blank=True, help_text="Set while a probe runs.")
    confirmed = models.BooleanField(default=False, help_text="It failed again after other workers had succeeded.")
    blamed_on = models.CharField(
        max_length=10, choices=Evidence, blank=True, help_text="Set once the fault is known to be the worker's."
    )

    class Meta:
        constraints = [models.UniqueConstraint(fields=["array", "stage", "worker"], name="one_suspicion_per_worker")]

    def __str__(self) -> str:
        return f"suspicion of worker {self.worker_id} by array A{self.array_id}"

    @property
    def verdict(self) -> str:
        """Why the worker is blamed, as a clause."""
        if self.blamed_on == self.Evidence.HEALTH:
            return "its health check failed too, while other workers succeeded"
        return f"it failed {self.failures} members in a row, while other workers succeeded"
