"""Drains: orders that take a worker, a pool or everything out of service, now or at a set time."""

from datetime import UTC

from django.db import models
from django.db.models.functions import Coalesce
from django.utils import timezone

from pools.models.pools import Pool
from pools.models.workers import Worker

MAX_REASON = 200


class Drain(models.Model):
    """The row exists from the order until it is lifted. Each worker's own row shows what is in force for it."""

    pool = models.ForeignKey(
        Pool, models.CASCADE, null=True, blank=True, related_name="drains", help_text="Empty for all pools."
    )
    worker = models.ForeignKey(
        Worker, models.CASCADE, null=True, blank=True, related_name="+", help_text="Empty for all workers."
    )
    host = models.CharField(
        max_length=255, blank=True, help_text="The worker's SSH host. The pool's other workers on it are drained too."
    )
    starts_at = models.DateTimeField()
    # Stored, and not derived from `starts_at`, so that setting the clock back puts no worker into service.
    in_force = models.BooleanField(default=False)
    evict = models.BooleanField(default=True, help_text="Running jobs are stopped, and queued again.")
    reason = models.CharField(max_length=MAX_REASON, blank=True)
    actor = models.CharField(max_length=150, blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(Coalesce("pool", 0), Coalesce("worker", 0), name="one_drain_per_scope")]

    def __str__(self) -> str:
        return f"drain of {self.subject}"

    @property
    def subject(self) -> str:
        return f"worker {self.worker}" if self.worker_id else f"pool {self.pool}" if self.pool_id else "every pool"

    @property
    def undo_command(self) -> str:
        return f"`skyweb pool undrain {self.pool or '--all'}{f' {self.worker}' if self.worker_id else ''}`"

    @property
    def time_text(self) -> str:
        return f"{self.starts_at.astimezone(UTC):%Y-%m-%d %H:%M:%S}".removesuffix(":00") + " UTC"

    @property
    def ending(self) -> str:
        """The end of a sentence about the drain: its reason, if it has one, and a full stop."""
        return f": {self.reason.rstrip('.')}." if self.reason else "."
