"""The fair-share weights, caps and priority ceilings that admins set."""

from django.db import models
from django.db.models import Q

from users.models import User, Workspace


class Limit(models.Model):
    """The limits of one user or one workspace. The row that has neither holds the defaults for each user."""

    user = models.OneToOneField(User, models.CASCADE, null=True, blank=True, related_name="+")
    workspace = models.OneToOneField(Workspace, models.CASCADE, null=True, blank=True, related_name="+")
    weight = models.FloatField(null=True, blank=True)
    max_gpus = models.FloatField("max GPUs", null=True, blank=True)
    max_jobs = models.PositiveIntegerField(null=True, blank=True)
    max_priority = models.PositiveIntegerField(null=True, blank=True)
    max_output_gib = models.FloatField("max output GiB", null=True, blank=True)

    class Meta:
        constraints = [models.CheckConstraint(condition=Q(user=None) | Q(workspace=None), name="one_subject_per_limit")]

    def __str__(self) -> str:
        return f"user {self.user}" if self.user else f"workspace {self.workspace}" if self.workspace else "each user"
