"""What a worker's receipt said about a retry that a restored backup lacked."""

from django.db import models

from jobs.models.jobs import Job


class RestoredRetry(models.Model):
    """The earlier tries may be missing too, or may come back later from other workers."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    earlier_tries = models.JSONField()  # Job ids.
    task_ids = models.JSONField()  # The `SKYPILOT_TASK_ID` of each stage.

    @property
    def tries(self) -> list[int]:
        return [self.job_id, *self.earlier_tries]
