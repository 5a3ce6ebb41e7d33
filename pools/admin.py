"""Pools in Django admin. Rows are read-only: every change goes through the functions that the API calls."""

from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from pools import actions, questions
from pools.apply import require_live, rollback
from pools.file_forms import EditPoolFile, NewPoolFile
from pools.forms import NewEmptyPool, ResizePool, SharePaths
from pools.infra import actions as infra_actions
from pools.infra import views as infra_views
from pools.infra.forms import EditInfra, MapNames, NewInfra
from pools.maintenance import actions as maintenance_actions
from pools.maintenance import admin as maintenance_admin  # noqa: F401 (It registers its page.)
from pools.maintenance.forms import drain_form
from pools.models import DEFAULT_POOL, ForeignMachine, Infra, JoinToken, Pool, PoolEvent, PoolVersion, Worker
from pools.providers.registry import kinds
from pools.provisioning import foreign
from skyweb.base.database import writing
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web.admin import RecordAdmin, RecordInline
from skyweb.base.web.confirmation import confirm
from skyweb.base.wording import count
from users.access import caller_of
from users.web.action_admin import MAX_ASKED, ActionAdmin, row_action
from users.web.action_forms import ActionForm

DRAIN = row_action("drain", maintenance_actions.drain, "Drain now, moving their jobs", questions.ask_to_drain)


def _verbatim(text: str | None) -> str:
    """Shows a file or a script as it is. In a plain field, it would lose its indentation and its backticks."""
    return format_html('<pre tabindex="0">{}</pre>', text) if text else "-"


class WorkerInline(RecordInline):
    model = Worker
    fields = ["name", "state", "version", "host", "connected", "failure"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Worker]:
        return super().get_queryset(request).exclude(state=Worker.State.GONE).select_related("version")


class VersionInline(RecordInline):
    model = PoolVersion
    fields = ["number", "created_at", "mode", "infra", "failures", "fate"]


@admin.register(Pool)
class PoolAdmin(RecordAdmin, ActionAdmin):
    list_display = [
        "name",
        "workspace",
        "owner",
        "infra",
        "version",
        "min_workers",
        "max_workers",
        "removed_at",
        "edit",
    ]
    list_select_related = ["workspace", "owner", "version"]
    list_filter = [("removed_at", admin.EmptyFieldListFilter), "infra", "workspace"]
    search_fields = ["name", "owner__username"]
    inlines = [WorkerInline, VersionInline]
    exclude = ["health_check"]
    readonly_fields = ["health_script", "edit"]
    add_forms = [NewPoolFile, NewEmptyPool]
    # The questions name the jobs and the unsaved outputs that `force` and `discard_unsaved` give up.
    actions = [
        row_action("roll_back", rollback, "Roll back", questions.ask_to_roll_back),
        row_action("allow_preemption", partial(actions.set_preemption, enabled=True), "Turn preemption on"),
        row_action("stop_preemption", partial(actions.set_preemption, enabled=False), "Turn preemption off"),
        DRAIN,
        row_action(
            "bring_down",
            partial(actions.bring_down, force=True, discard_unsaved=True),
            "Bring down",
            questions.ask_to_bring_down,
        ),
        row_action(
            "purge",
            partial(actions.bring_down, force=True, purge=True, discard_unsaved=True),
            "Bring down, forgetting machines that cannot be reached",
            partial(questions.ask_to_bring_down, purge=True),
        ),
    ]

    def get_urls(self) -> list[URLPattern]:
        edit = path("<int:pool_id>/edit/", self.admin_site.admin_view(self.edit_view), name="pools_pool_edit")
        return [edit, *super().get_urls()]

    @admin.display(description="Health check")
    def health_script(self, pool: Pool) -> str:
        return _verbatim(pool.health_check)

    @admin.display(description="Settings")
    def edit(self, pool: Pool) -> str:
        url = reverse("admin:pools_pool_edit", args=[pool.id])
        return "" if pool.down_requested_at or pool.job_id else format_html('<a href="{}">Edit</a>', url)

    def edit_view(self, request: HttpRequest, pool_id: int) -> HttpResponse:
        """The pool's forms. They have a page of their own, because the change page shows the pool's records."""
        if not (pool := self.get_object(request, str(pool_id))) or pool.job_id:
            raise NotFound(f"There is no pool {pool_id} to edit.")
        pool = require_live(pool)
        page_forms: list[ActionForm] = [] if pool.name == DEFAULT_POOL else [EditPoolFile(request, pool)]
        page_forms += [ResizePool(request, pool)] if pool.infra else []
        page_forms += [SharePaths(request, pool), MapNames(request, pool), drain_form(request, pool)]
        return self.show_forms(request, f"Edit pool {pool}", page_forms)


@admin.register(PoolVersion)
class PoolVersionAdmin(RecordAdmin):
    list_display = ["pool", "number", "created_at", "author", "mode", "infra", "failures"]
    list_filter = ["mode", "infra"]
    search_fields = ["pool__name", "author__username", "yaml"]
    exclude = ["sealed_secrets", "spec_json", "yaml", "health_check"]
    readonly_fields = ["file", "health_script"]

    def file(self, version: PoolVersion) -> str:
        return _verbatim(version.yaml)

    @admin.display(description="Health check")
    def health_script(self, version: PoolVersion) -> str:
        return _verbatim(version.health_check)


@admin.register(Worker)
class WorkerAdmin(RecordAdmin):
    list_display = ["name", "pool", "status", "version", "host", "cpus", "memory", "sandbox", "last_seen"]
    list_select_related = ["pool", "version"]
    list_filter = ["state", "connected", "infra", "sandbox"]
    search_fields = ["name", "pool__name", "host", "address"]
    readonly_fields = ["history"]
    actions = [
        DRAIN,
        row_action("undrain", maintenance_actions.undrain, "Put back into service"),
        "remove",
    ]

    @admin.display(description="Events")
    def history(self, worker: Worker) -> str:
        """A link instead of an inline, which would render every event on one page."""
        url = reverse("admin:pools_poolevent_changelist", query={"worker": worker.id})
        return format_html('<a href="{}">All events</a>', url)

    @admin.action(description="Remove")
    def remove(self, request: HttpRequest, rows: QuerySet[Worker]) -> None:
        """Asks one question about all the workers, since one for each would be slow and too long to read."""
        if len(workers := list(rows[: MAX_ASKED + 1])) > MAX_ASKED:
            raise Refused(f"Select at most {MAX_ASKED:,} rows.")
        with writing():  # Nothing can start or be left unsaved between the question and the change.
            confirm(request, questions.ask_to_remove_workers(caller_of(request), workers))
            actions.remove_workers(caller_of(request), workers, discard_unsaved=True)
        messages.success(request, f"Removing {count(len(workers), 'worker')}.")


@admin.register(JoinToken)
class JoinTokenAdmin(RecordAdmin):
    list_display = ["id", "pool", "created_by", "worker", "expires_at", "revoked_at"]
    list_select_related = ["pool", "created_by", "worker"]
    list_filter = [("revoked_at", admin.EmptyFieldListFilter), "on_server"]
    search_fields = ["pool__name", "created_by__username"]
    actions = [
        row_action(
            "revoke",
            lambda caller, token: actions.revoke_join_token(caller, token.pool, token.id),
            ask=questions.ask_to_revoke,
        )
    ]


@admin.register(PoolEvent)
class PoolEventAdmin(RecordAdmin):
    list_display = ["at", "pool", "worker", "actor", "message"]
    list_select_related = ["pool", "worker"]
    list_filter = ["at"]
    search_fields = ["pool__name", "worker__name", "actor", "message"]


@admin.register(ForeignMachine)
class ForeignMachineAdmin(RecordAdmin):
    list_display = ["name", "infra", "host", "found_at", "removal_requested_at"]
    list_filter = ["infra"]
    search_fields = ["name", "host"]
    actions = [
        row_action(
            "remove",
            lambda caller, machine: foreign.request_removal(caller, machine.name),
            ask=infra_views.ask_to_remove_machine,
        )
    ]


@admin.register(Infra)
class InfraAdmin(ActionAdmin):
    list_display = ["name", "kind", "created_at"]
    list_filter = ["kind"]
    search_fields = ["name"]
    add_forms, change_forms = [NewInfra], [EditInfra]
    actions = [
        "check_hosts",
        row_action(
            "remove", lambda caller, row: infra_actions.remove_infra(caller, row.name), ask=infra_views.ask_to_remove
        ),
    ]

    def add_view(self, request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        return self.show_forms(request, "Add infra", [NewInfra(request, kind) for kind in kinds()])

    @admin.action(description="Check")
    def check_hosts(self, request: HttpRequest, rows: QuerySet[Infra]) -> None:
        for row in rows:
            for finding in infra_actions.check_infra(caller_of(request), row.name):
                level = messages.SUCCESS if finding.ok else messages.ERROR
                messages.add_message(request, level, f"{row}, {finding.subject}: {finding.detail}")
