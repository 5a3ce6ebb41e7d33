"""How far jobs' logs have been forwarded. See jobs/log_stores/forwarder.py."""

from django.db import models


class Forwarding(models.Model):
    """How far logs have been sent to one log store.

    The store has the complete log of every allocation with an id up to `last_allocation`, except those in `open_logs`.
    """

    store = models.CharField(max_length=20, primary_key=True)
    last_allocation = models.PositiveBigIntegerField()
    # Allocation id, as a string -> how many bytes of its log have been sent.
    open_logs = models.JSONField(default=dict)
    sent_at = models.DateTimeField(null=True)
    behind_since = models.DateTimeField(null=True)
    error = models.TextField(blank=True)
    error_at = models.DateTimeField(null=True)
    refused_lines = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return f"forwarding to {self.store}"
