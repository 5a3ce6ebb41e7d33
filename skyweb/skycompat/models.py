"""The table that holds each call's outcome until the `sky` client fetches it."""

import uuid
from datetime import timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

from users.models import User

# How long a `Request` row is kept: SKYWEB_KEEP_REQUESTS_DAYS, where 0 means no limit. It is at least an hour, so that
# the client has time to fetch the result.
REQUEST_LIFETIME = max(timedelta(settings.KEEP["requests"][0] or 36_500), timedelta(hours=1))


def new_id() -> str:
    """The default of `Request.id`. A migration refers to this function by its path."""
    return str(uuid.uuid4())


class Request(models.Model):
    """The outcome of one `sky` call, for the client to fetch. The call's body may hold secrets, so is not stored."""

    class Status(models.TextChoices):
        # Only a request that waits for a job or follows a log is RUNNING. Other calls finish before the reply.
        RUNNING = "RUNNING"
        SUCCEEDED = "SUCCEEDED"
        FAILED = "FAILED"
        CANCELLED = "CANCELLED"

    id = models.CharField(primary_key=True, max_length=36, default=new_id)
    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    by_job = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="The id of the job whose token made the call."
    )
    name = models.CharField(max_length=50)
    status = models.CharField(max_length=10, choices=Status, default=Status.SUCCEEDED)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(db_index=True)
    text = models.TextField(blank=True)
    packed_result = models.BinaryField(help_text="The value, or the error, as deflated JSON.")
    details = models.JSONField(
        default=dict, help_text="The job that the request waits for, and the logs that it refers to."
    )
