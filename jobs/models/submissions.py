"""A Submission is one launch: the frozen task file that its jobs share."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models import Q

from pools.models import Pool
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import from_json, to_json
from skyweb.spec.values import Spec
from users.models import User, Workspace

if TYPE_CHECKING:
    from jobs.models.jobs import Job


class Submission(models.Model):
    """What was asked for, frozen. With more than one job it is an array, known to users as `A` and its id."""

    owner = models.ForeignKey(User, models.PROTECT, related_name="submissions")
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="submissions")
    created_at = models.DateTimeField()
    idempotency_key = models.CharField(max_length=200, blank=True)
    fingerprint = models.CharField(max_length=64, blank=True, help_text="Tells a repeat from a reused key.")
    yaml = models.TextField()
    spec_json = models.JSONField()  # Packed; see skyweb/base/db/json_dedup.py.
    sweep_order = models.JSONField(default=list, blank=True)  # Its names. PostgreSQL reorders a mapping's keys.
    overrides_json = models.JSONField(default=dict, blank=True)  # The flags, but for secrets, for an edit and rerun.
    sealed_secrets = models.TextField(blank=True)
    uploads = models.JSONField(default=dict, blank=True)  # Local path -> digest.
    command = models.TextField(blank=True)
    git_commit = models.CharField(
        max_length=100, blank=True, help_text="With `-dirty` the tree had changes; with `-unverified` it may have had."
    )
    warnings = models.JSONField(default=list, blank=True)
    named_pool = models.CharField(max_length=63, blank=True)
    # What that name meant at the launch. Once the pool is deleted, anyone may give the name to another.
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    num_jobs = models.PositiveIntegerField(help_text="Of the original array: a retry may hold fewer.")
    is_array = models.BooleanField()
    after: "models.ManyToManyField[Job, Any]" = models.ManyToManyField("Job", blank=True, related_name="dependents")

    # A gated submission's jobs wait for the scheduler to admit them: it has dependencies or array limits.
    gated = models.BooleanField(default=False)
    gate_reason = models.TextField(blank=True)

    # Large or costly columns that running a job does not need.
    FOR_PEOPLE = ("yaml", "overrides_json", "command", "warnings", "created_at")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"], condition=~Q(idempotency_key=""), name="one_submission_per_key"
            )
        ]

    def __str__(self) -> str:
        return f"submission {self.pk}"

    @cached_property
    def spec(self) -> Spec:
        return from_json(Spec, self.spec_json)

    def set_spec(self, spec: Spec) -> None:
        self.spec_json = pack(to_json(spec))
        self.__dict__.pop("spec", None)

    def set_pool(self, pool: Pool | None) -> None:
        self.pool, self.named_pool = pool, pool.name if pool else ""

    @property
    def array_id(self) -> str | None:
        return f"A{self.pk}" if self.is_array else None

    def sweep_values(self, rank: int) -> dict[str, str]:
        values = {}
        for name in reversed(self.sweep_order or self.spec.array.sweep):
            choices = self.spec.array.sweep[name]
            rank, choice = divmod(rank, len(choices))
            values[name] = choices[choice]
        return dict(reversed(values.items()))


class Label(models.Model):
    submission = models.ForeignKey(Submission, models.CASCADE, related_name="labels")
    key = models.CharField(max_length=320)
    value = models.CharField(max_length=320, blank=True)

    class Meta:
        indexes = [models.Index(fields=["key", "submission", "value"])]
