"""Configured infra, and the machines on it that belong to another copy of this server."""

from django.db import models
from django.utils import timezone

LOCAL = "local"


class Infra(models.Model):
    """A configured source of machines, named KIND/NAME. The infra `local` always exists, and has no row."""

    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=63)
    options = models.JSONField(blank=True, help_text="The provider's options; see docs/operations/infra.md.")
    sealed_options = models.TextField(blank=True, editable=False)  # The options that are credentials, encrypted.
    stock = models.JSONField(null=True, editable=False)  # The latest result of the provider's `take_stock`.
    stock_at = models.DateTimeField(null=True, editable=False)
    stock_error = models.TextField(blank=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        verbose_name_plural = "infra"
        constraints = [models.UniqueConstraint(fields=["name"], name="one_infra_per_name")]

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class ForeignMachine(models.Model):
    """A machine that another copy of this server created or may still use. It is deleted only if an admin asks."""

    infra = models.CharField(max_length=100)
    host = models.CharField(max_length=255)
    name = models.CharField(max_length=255)
    found_at = models.DateTimeField(default=timezone.now)
    removal_requested_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["infra", "host", "name"], name="one_foreign_machine")]

    def __str__(self) -> str:
        return self.name
