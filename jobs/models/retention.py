"""Retention's accounts, which spare it from reading the history again. See jobs/retention/job_data.py."""

from django.db import models
from django.db.models import Q


class Inventory(models.Model):
    name = models.CharField(max_length=20, primary_key=True)
    last_key = models.PositiveBigIntegerField(default=0, help_text="The last job or worker that was entered.")
    size = models.BigIntegerField(default=0, help_text="Bytes, of the leftovers that are still there.")

    def __str__(self) -> str:
        return self.name


class Leftover(models.Model):
    """What one job or worker has left of one kind. Once that is removed, the row stays to say so."""

    inventory = models.ForeignKey(Inventory, models.CASCADE, related_name="leftovers", db_index=False)
    key = models.PositiveBigIntegerField()
    ended_at = models.DateTimeField(null=True, blank=True, help_text="Empty while it may still grow.")
    size = models.PositiveBigIntegerField(default=0)
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "inventory"], name="one_leftover_per_key")]
        indexes = [
            models.Index(fields=["inventory", "ended_at", "key"], condition=Q(removed_at=None), name="leftovers")
        ]

    def __str__(self) -> str:
        return f"{self.inventory_id} of {self.key}"
