"""How far jobs' logs have been forwarded. See jobs/log_stores/forwarder.py."""

from django.db import models


class Forwarding(models.Model):
    """One log store's progress. It has the whole of every log up to `last_allocation`, except for `open_logs`."""

    store = models.CharField(max_length=20, primary_key=True)
    last_allocation = models.PositiveBigIntegerField()
    open_logs = models.JSONField(default=dict)  # Allocation id, as a string -> how many bytes the store has.
    sent_at = models.DateTimeField(null=True)
    behind_since = models.DateTimeField(null=True)
    error = models.TextField(blank=True)
    error_at = models.DateTimeField(null=True)
    refused_lines = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return f"forwarding to {self.store}"
