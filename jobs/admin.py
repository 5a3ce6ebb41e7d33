"""Jobs in Django admin. Rows are read-only, and no query gets slower as the job history grows.

Django discovers only `jobs.admin`, so this module imports the admin module of each feature.
"""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME, ActionForm
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from jobs import startup
from jobs.access import array_filter
from jobs.actions.retry import Retry
from jobs.actions.retry_copy import Edits
from jobs.actions.shown import Shown
from jobs.listing.counts import status_counts
from jobs.listing.filters import searched_id
from jobs.models import Allocation, Attempt, Event, Forwarding, Job, Submission, Task, Upload
from jobs.notifications import admin as notifications_admin  # noqa: F401
from jobs.outputs import admin as outputs_admin  # noqa: F401
from jobs.queue import admin as queue_admin  # noqa: F401
from jobs.schedules import admin as schedules_admin  # noqa: F401
from jobs.states import Status
from jobs.storage import admin as storage_admin  # noqa: F401
from jobs.usage import admin as usage_admin  # noqa: F401
from jobs.views import buttons
from skyweb.base.web.admin import NEWEST_SEARCHED, RecordAdmin, RecordInline, newest_rows
from skyweb.spec import Overrides
from skyweb.startup_times import format_seconds, parts_of


class HistoryAdmin(RecordAdmin):
    """The admin for a table that grows with the job history. Unindexed searches cover only the newest rows."""

    sortable_by = ()
    ordering = ["-id"]
    job_id_lookup = "job_id"
    filters_are_indexed = False
    search_help_text = (
        f"A job's or an array's id finds any row. Text and filters search only the newest {NEWEST_SEARCHED:,} rows."
    )

    def get_search_results(self, request: HttpRequest, queryset: QuerySet[Any], search_term: str) -> tuple[Any, bool]:
        text = search_term.strip()
        is_array, number = searched_id(text)
        if number is not None and not is_array:
            return queryset.filter(**{self.job_id_lookup: number}), False
        newest = queryset
        if text or (queryset.query.has_filters() and not self.filters_are_indexed):
            newest = newest_rows(queryset)
        found, has_duplicates = super().get_search_results(request, newest, search_term)
        if is_array:  # The text may be part of a name too, as `a100` is.
            tries = Job.objects.filter(Q(submission=number) | Q(member_of=number))
            rows = self.model.objects.filter(**{f"{self.job_id_lookup}__in": tries.values("id")})
            found = queryset.filter(id__in=rows.values("id").union(found.order_by().values("id")))
        return found, has_duplicates


class TaskInline(RecordInline):
    model = Task
    fk_name = "job"
    fields = ["stage", "name", "status", "pool", "attempt_count", "ran_in_id", "exit_code", "failure_text"]
    readonly_fields = ["status", "ran_in_id", "failure_text"]


class AttemptInline(RecordInline):
    model = Attempt
    fields = ["number", "started_at", "ended_at", "end_reason", "end_message"]


class AllocationInline(RecordInline):
    model = Allocation
    fields = ["rank", "worker", "pool_version", "cpus", "memory", "gpus", "ports", "desired", "observed", "exit_code"]


class EventInline(RecordInline):
    model = Event
    fields = ["at", "status", "actor", "message"]


class JobActionForm(ActionForm):
    priority = forms.IntegerField(required=False)


@admin.register(Job)
class JobAdmin(HistoryAdmin):
    list_display = ["id", "name", "status", "reason", "owner", "pool", "submitted_at"]
    list_select_related = ["owner", "pool", "queued_as", "submission"]
    list_filter = ["status", "pool", "workspace", "owner"]
    search_fields = ["name"]
    search_help_text = f"A job's or an array's id, or part of a name among the newest {NEWEST_SEARCHED:,} jobs."
    job_id_lookup = "id"
    filters_are_indexed = True
    readonly_fields = ["reason"]
    inlines = [TaskInline, EventInline]
    actions = ["cancel_jobs", "retry_jobs", "retry_afresh", "retry_no_cache", "hold_jobs", "release_jobs", "prioritise"]
    action_form = JobActionForm

    def get_ordering(self, request: HttpRequest) -> tuple[str, ...]:
        """Orders newest first. A filtered list is ordered by submission, as the indexes are, to avoid a sort."""
        is_filtered = any(name.endswith("__exact") for name in request.GET)
        return ("-submission_id", "-id") if is_filtered else ("-id",)

    def get_fields(self, request: HttpRequest, obj: Job | None = None) -> list[Any]:
        first = ["name", "status", "reason", "owner"]
        return [*first, *(field for field in super().get_fields(request, obj) if field not in first)]

    def view_on_site(self, job: Job) -> str:
        return reverse("job", args=[job.id])

    def reason(self, job: Job) -> str:
        return job.pending_reason or job.failure_text

    @admin.action(description="Cancel")
    def cancel_jobs(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.cancel_jobs(request, _shown(request, jobs))

    @admin.action(description="Retry")
    def retry_jobs(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.retry_jobs(request, _shown(request, jobs), Retry())

    @admin.action(description="Retry from nothing")
    def retry_afresh(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.retry_jobs(request, _shown(request, jobs), Retry(fresh=True))

    @admin.action(description="Retry, and build the environments anew")
    def retry_no_cache(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.retry_jobs(request, _shown(request, jobs), Retry(edits=Edits(Overrides(no_cache=True))))

    @admin.action(description="Hold")
    def hold_jobs(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.hold_jobs(request, _shown(request, jobs))

    @admin.action(description="Release")
    def release_jobs(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.release_jobs(request, _shown(request, jobs))

    @admin.action(description="Set the priority")
    def prioritise(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        buttons.prioritise_jobs(request, _shown(request, jobs))


def _shown(request: HttpRequest, jobs: QuerySet[Job]) -> Shown:
    """Django has already limited `jobs` to the selected rows that match the list's filters."""
    covers_all = forms.BooleanField(required=False).clean(request.POST.get("select_across"))
    return Shown(
        ticked=None if covers_all else request.POST.getlist(ACTION_CHECKBOX_NAME),
        listed=jobs.order_by().select_related(None),
        filters="the list's filters" * bool(request.GET.keys() - {"p"}),
        only_succeeded=request.GET.get("status__exact") == Status.SUCCEEDED,
        counted=request.POST.get("counted"),
    )


@admin.register(Submission)
class SubmissionAdmin(HistoryAdmin):
    list_display = ["id", "name", "owner", "workspace", "num_jobs", "created_at"]
    list_select_related = ["owner", "workspace"]
    list_filter = ["workspace", "owner"]
    search_fields = ["yaml"]
    job_id_lookup = "jobs__id"
    # `spec_json` is hidden because secret values are redacted only in `yaml`.
    exclude = ["sealed_secrets", "fingerprint", "yaml", "after", "spec_json", "warnings"]
    readonly_fields = ["its_warnings", "its_jobs", "array", "file"]

    def name(self, submission: Submission) -> str:
        return submission.spec.name

    @admin.display(description="Warnings")
    def its_warnings(self, submission: Submission) -> str:
        return "\n".join(submission.warning_texts) or "-"

    def its_jobs(self, submission: Submission) -> str:
        url = reverse("admin:jobs_job_changelist", query={"submission__id__exact": submission.id})
        return format_html('<a href="{}">List them</a>', url)

    def array(self, submission: Submission) -> str:
        """Counts the latest tries of an array's members, and links to its page."""
        if not submission.is_array:
            return "-"
        counts = status_counts(Job.objects.filter(array_filter([submission.id])))
        text = ", ".join(f"{number:,} {status}" for status, number in sorted(counts.items()))
        return format_html('<a href="{}">{}</a>: {}', reverse("array", args=[submission.id]), submission.array_id, text)

    def file(self, submission: Submission) -> str:
        return format_html("<pre>{}</pre>", submission.yaml)


@admin.register(Task)
class TaskAdmin(HistoryAdmin):
    list_display = ["id", "job_id", "stage", "name", "status", "pool", "attempt_count", "failure_text"]
    list_select_related = ["pool"]
    list_filter = ["state"]
    search_fields = ["name"]
    inlines = [AttemptInline]


@admin.register(Attempt)
class AttemptAdmin(HistoryAdmin):
    list_display = ["id", "task", "number", "started_at", "ended_at", "end_reason", "end_message"]
    list_select_related = ["task"]
    list_filter = ["end_reason"]
    search_fields = ["end_message"]
    job_id_lookup = "task__job_id"
    readonly_fields = ["before_run"]
    inlines = [AllocationInline]

    def before_run(self, attempt: Attempt) -> str:
        job, numbers = attempt.task.job, (attempt.number - 1, attempt.number)
        nodes = list(
            job.allocations.filter(task=attempt.task, attempt__number__in=numbers)
            .select_related("attempt", "worker")
            .order_by("rank")
        )
        times = startup.of_nodes(job, list(job.tasks.order_by("stage")), nodes, timezone.now())
        lines = []
        for node in (node for node in nodes if node.attempt == attempt):
            parts = ", ".join(f"{label} {format_seconds(spent)}" for label, spent in parts_of(times[node.id]).items())
            lines.append(f"Node {node.rank}: {parts or 'under a second'}. {times[node.id]['environments'] or ''}")
        return "\n".join(lines)


@admin.register(Allocation)
class AllocationAdmin(HistoryAdmin):
    list_display = ["id", "purpose", "job_id", "rank", "worker", "gpus", "desired", "observed", "cause", "exit_code"]
    list_select_related = ["worker"]
    list_filter = ["observed", "purpose"]
    search_fields = ["worker__name"]


@admin.register(Event)
class EventAdmin(HistoryAdmin):
    list_display = ["id", "at", "job_id", "status", "actor", "message"]
    list_filter = ["status"]
    search_fields = ["message", "actor"]


@admin.register(Upload)
class UploadAdmin(RecordAdmin):
    list_display = ["digest", "owner", "packed_bytes", "unpacked_bytes", "created_at", "used_at"]
    list_select_related = ["owner"]
    list_filter = ["owner"]
    search_fields = ["digest", "snapshot"]


@admin.register(Forwarding)
class ForwardingAdmin(RecordAdmin):
    list_display = ["store", "sent_at", "behind_since", "refused_lines", "error_at", "error"]
