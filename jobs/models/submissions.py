"""A Submission is one launch: the frozen task file that its jobs share."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models import Q

from pools.models import Pool
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import from_json, to_json
from skyweb.spec.values import Problem, Spec
from users.models import User, Workspace

if TYPE_CHECKING:
    from jobs.models.jobs import Job


class Submission(models.Model):
    """One launch, with its frozen task file. Users refer to an array by `A` and its submission's id, such as A12."""

    owner = models.ForeignKey(User, models.PROTECT, related_name="submissions")
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="submissions")
    created_at = models.DateTimeField()
    idempotency_key = models.CharField(max_length=200, blank=True)
    fingerprint = models.CharField(
        max_length=64,
        blank=True,
        help_text="A hash of the request, to detect an idempotency key that is reused for another.",
    )
    yaml = models.TextField()
    spec_json = models.JSONField()  # Repeated values are stored once. See skyweb/base/db/json_dedup.py.
    # The sweep's variable names, in order. `spec_json` cannot keep that order, because PostgreSQL reorders the keys of
    # a JSON object.
    sweep_order = models.JSONField(default=list, blank=True)
    # The launch's flags, without secrets. A rerun starts from them.
    overrides_json = models.JSONField(default=dict, blank=True)
    sealed_secrets = models.TextField(blank=True)
    uploads = models.JSONField(default=dict, blank=True)  # A path on the client's machine -> its upload's digest.
    # The client's files that hold secrets: by their names in the workdir, or else by absolute paths. A retry that
    # uploads new files leaves them out, as the launch did.
    secret_files = models.JSONField(default=list, blank=True)
    command = models.TextField(blank=True)
    git_commit = models.CharField(
        max_length=100,
        blank=True,
        help_text="Ends in `-dirty` if the tree had uncommitted changes, or `-unverified` if that is unknown.",
    )
    # Warnings about the task file. Each is a string, or a dict of a `Problem`'s fields if it has a position or a key.
    # Read them with `get_warnings`.
    warnings = models.JSONField(default=list, blank=True)
    named_pool = models.CharField(max_length=63, blank=True)
    # The pool that had the name `named_pool` at the launch. A retry checks it, because anyone may reuse the name of a
    # deleted pool.
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    num_jobs = models.PositiveIntegerField(help_text="The size of the original array. A retry may have fewer jobs.")
    is_array = models.BooleanField()
    after: "models.ManyToManyField[Job, Any]" = models.ManyToManyField("Job", blank=True, related_name="dependents")

    # `gated` means that the submission has dependencies or array limits. Its jobs then wait until
    # jobs/scheduler/dependencies.py sets `Job.admitted`, and `gate_reason` tells users why.
    gated = models.BooleanField(default=False)
    gate_reason = models.TextField(blank=True)

    # Columns that are large or slow to decode, and are not needed to run a job. Hot paths defer them.
    DISPLAY_ONLY_FIELDS = ("yaml", "overrides_json", "secret_files", "command", "warnings", "created_at")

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

    def get_warnings(self) -> list[Problem]:
        return [Problem(stored) if isinstance(stored, str) else Problem(**stored) for stored in self.warnings]

    def set_warnings(self, warnings: Iterable[Problem]) -> None:
        self.warnings = [each.message if each == Problem(each.message) else asdict(each) for each in warnings]

    @property
    def warning_texts(self) -> list[str]:
        return [str(warning) for warning in self.get_warnings()]

    def set_pool(self, pool: Pool | None) -> None:
        self.pool, self.named_pool = pool, pool.name if pool else ""

    @property
    def array_id(self) -> str | None:
        return f"A{self.pk}" if self.is_array else None

    def sweep_values(self, rank: int) -> dict[str, str]:
        """Returns the sweep's variables for the job of that rank. The last variable changes fastest."""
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
