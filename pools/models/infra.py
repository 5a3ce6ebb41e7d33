from django.db import models
from django.utils import timezone

LOCAL = "local"


class Infra(models.Model):
    """Somewhere that machines come from. `local` needs no row."""

    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=63)
    options = models.JSONField(blank=True, help_text="As its provider takes them; see docs/infra.md.")
    sealed_options = models.TextField(blank=True, editable=False)  # Its credentials.
    stock = models.JSONField(null=True, editable=False)  # What it had when it was last asked.
    stock_at = models.DateTimeField(null=True, editable=False)
    stock_error = models.TextField(blank=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        verbose_name_plural = "infra"
        constraints = [models.UniqueConstraint(fields=["name"], name="one_infra_per_name")]

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class ForeignMachine(models.Model):
    """One that another copy of this server has made, or may still use. Only an admin's request removes it."""

    infra = models.CharField(max_length=100)
    host = models.CharField(max_length=255)
    name = models.CharField(max_length=255)
    found_at = models.DateTimeField(default=timezone.now)
    removal_requested_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["infra", "host", "name"], name="one_foreign_machine")]

    def __str__(self) -> str:
        return self.name
