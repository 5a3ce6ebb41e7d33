"""Pools in Django admin. Rows are read-only: every change goes through the functions that the API calls."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse

from pools import actions
from pools.apply import apply_pool, resize_pool, rollback
from pools.infra import actions as infra_actions
from pools.maintenance import actions as maintenance_actions
from pools.maintenance.admin import AdminDrainForm
from pools.models import ForeignMachine, Infra, JoinToken, Pool, PoolEvent, PoolVersion, Worker
from pools.providers.registry import kinds
from pools.provisioning import foreign
from pools.views import SharedPathsForm
from skyweb.base.errors import Refused
from skyweb.base.web.admin import RecordAdmin, RecordInline
from skyweb.spec import Problem
from skyweb.spec.limits import MAX_NUMBER
from users.access import Caller, caller_of
from users.web.action_admin import change_each, row_action


class ApplyForm(forms.Form):
    yaml = forms.CharField(label="File", strip=False, widget=forms.Textarea({"cols": 100, "rows": 20}))
    mode = forms.ChoiceField(choices=PoolVersion.Mode.choices)


class NewPoolForm(ApplyForm):
    name = forms.CharField(max_length=63)
    workspace = forms.CharField(max_length=63, required=False, help_text="Default: the file's, or `default`.")
    field_order = ["name", "workspace"]


class ResizeForm(forms.Form):
    workers = forms.IntegerField(min_value=0, max_value=MAX_NUMBER)


class RollbackForm(forms.Form):
    to = forms.IntegerField(
        label="Version", required=False, min_value=1, max_value=10**9, help_text="If empty, the last that served."
    )


class PreemptionForm(forms.Form):
    enabled = forms.BooleanField(required=False, help_text="A higher priority may evict preemptible jobs.")


class MapForm(forms.Form):
    names = forms.CharField(required=False, help_text="Pins and GPU names, such as: gcp A100")


class DownForm(forms.Form):
    force = forms.BooleanField(required=False, help_text="End its unfinished jobs.")
    purge = forms.BooleanField(required=False, help_text="Forget machines that cannot be reached.")
    discard_unsaved = forms.BooleanField(required=False, help_text="Lose the outputs that are only on its workers.")


class InfraForm(forms.ModelForm):
    kind = forms.ChoiceField(choices=lambda: [(kind, kind) for kind in kinds()])

    def clean(self) -> dict[str, Any]:
        given = {"kind": self.instance.kind, "name": self.instance.name} | self.cleaned_data
        try:
            if not self.errors:
                infra_actions.checked_options(given["kind"], given["name"], given["options"])
        except Refused as error:
            raise ValidationError(str(error)) from None
        return self.cleaned_data


class WorkerInline(RecordInline):
    model = Worker
    fields = ["name", "state", "version", "host", "connected", "failure"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Worker]:
        return super().get_queryset(request).exclude(state=Worker.State.GONE).select_related("version")


class VersionInline(RecordInline):
    model = PoolVersion
    fields = ["number", "created_at", "mode", "infra", "failures", "fate"]


class EventInline(RecordInline):
    model = PoolEvent
    fields = ["at", "actor", "message"]


@admin.register(Pool)
class PoolAdmin(RecordAdmin):
    list_display = ["name", "workspace", "owner", "infra", "version", "min_workers", "max_workers", "removed_at"]
    list_select_related = ["workspace", "owner", "version"]
    list_filter = [("removed_at", admin.EmptyFieldListFilter), "infra", "workspace"]
    search_fields = ["name", "owner__username"]
    inlines = [WorkerInline, VersionInline]
    actions = ["apply", "roll_back", "resize", "set_preemption", "set_shared_paths", "map_names", "drain", "bring_down"]

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        form = NewPoolForm(request.POST or None)
        names = [form.cleaned_data["name"]] if form.is_valid() else []
        if names and change_each(request, names, lambda caller, _: apply_pool(caller, **form.cleaned_data)[1]):
            return redirect("admin:pools_pool_changelist")
        return self._form_page(request, "Apply a pool's file", form, [])

    @admin.action(description="Apply a file")
    def apply(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        def change(caller: Caller, pool: Pool, **given: Any) -> list[Problem]:
            return apply_pool(caller, pool.name, **given)[1]

        version = pools[0].version if len(pools) == 1 else None
        initial = {"yaml": version.yaml, "mode": version.mode} if version else {}
        return self._confirm_and_run(request, pools, "Apply a file to", ApplyForm, change, initial)

    @admin.action(description="Roll back")
    def roll_back(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        return self._confirm_and_run(request, pools, "Roll back", RollbackForm, rollback)

    @admin.action(description="Resize")
    def resize(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        return self._confirm_and_run(request, pools, "Resize", ResizeForm, resize_pool)

    @admin.action(description="Set preemption")
    def set_preemption(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        return self._confirm_and_run(request, pools, "Set preemption in", PreemptionForm, actions.set_preemption)

    @admin.action(description="Set shared paths")
    def set_shared_paths(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        initial = {"paths": "\n".join(pools[0].shared_paths)} if len(pools) == 1 else {}
        title = "Set the shared paths of"
        return self._confirm_and_run(request, pools, title, SharedPathsForm, actions.set_shared_paths, initial)

    @admin.action(description="Map clouds and GPU names")
    def map_names(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        def change(caller: Caller, pool: Pool, names: str) -> None:
            infra_actions.map_pool(caller, pool, names.replace(",", " ").split())

        initial = {"names": " ".join(pools[0].stands_for)} if len(pools) == 1 else {}
        return self._confirm_and_run(request, pools, "Map clouds and GPU names to", MapForm, change, initial)

    @admin.action(description="Drain")
    def drain(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        return self._confirm_and_run(request, pools, "Drain", AdminDrainForm, maintenance_actions.drain)

    @admin.action(description="Bring down")
    def bring_down(self, request: HttpRequest, pools: QuerySet[Pool]) -> HttpResponse | None:
        return self._confirm_and_run(request, pools, "Bring down", DownForm, actions.bring_down)

    def _confirm_and_run(
        self,
        request: HttpRequest,
        pools: QuerySet[Pool],
        verb: str,
        form_class: type[forms.Form],
        change: Callable[..., list[Problem] | str | None],
        initial: dict[str, str] | None = None,
    ) -> HttpResponse | None:
        """Shows a form for an admin action and, once the form is submitted, calls `change` for each pool.

        Returns None when done, or else the form's page, which keeps its input after an error.
        """
        if gone := [pool.name for pool in pools if pool.removed_at]:
            messages.error(request, f"Pool {', '.join(gone)} is down already.")
            return None
        form = form_class(request.POST if "confirmed" in request.POST else None, initial=initial)
        if form.is_valid() and change_each(request, pools, partial(change, **form.cleaned_data)):
            return None
        return self._form_page(request, f"{verb} {', '.join(map(str, pools))}", form, pools)

    def _form_page(self, request: HttpRequest, title: str, form: forms.Form, pools: Iterable[Pool]) -> HttpResponse:
        context = {"title": title, "form": form, "pools": pools, "action": request.POST.get("action", "")}
        return TemplateResponse(
            request, "admin/pools/action_form.html", self.admin_site.each_context(request) | context
        )


@admin.register(PoolVersion)
class PoolVersionAdmin(RecordAdmin):
    list_display = ["pool", "number", "created_at", "author", "mode", "infra", "failures"]
    list_filter = ["mode", "infra"]
    search_fields = ["pool__name", "author__username", "yaml"]
    exclude = ["sealed_secrets", "spec_json"]


@admin.register(Worker)
class WorkerAdmin(RecordAdmin):
    list_display = ["name", "pool", "status", "version", "host", "cpus", "memory", "sandbox", "last_seen"]
    list_select_related = ["pool", "version"]
    list_filter = ["state", "connected", "infra", "sandbox"]
    search_fields = ["name", "pool__name", "host", "address"]
    inlines = [EventInline]
    actions = [
        row_action("drain", maintenance_actions.drain, "Drain, moving their jobs"),
        row_action("undrain", maintenance_actions.undrain, "Put back into service"),
        row_action("remove", actions.remove_worker, "Remove, moving their jobs"),
    ]


@admin.register(JoinToken)
class JoinTokenAdmin(RecordAdmin):
    list_display = ["id", "pool", "created_by", "worker", "expires_at", "revoked_at"]
    list_select_related = ["pool", "created_by", "worker"]
    list_filter = [("revoked_at", admin.EmptyFieldListFilter), "on_server"]
    search_fields = ["pool__name", "created_by__username"]
    actions = [row_action("revoke", lambda caller, token: actions.revoke_join_token(caller, token.pool, token.id))]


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
    actions = [row_action("remove", lambda caller, machine: foreign.request_removal(caller, machine.name))]


@admin.register(Infra)
class InfraAdmin(admin.ModelAdmin):
    form = InfraForm
    fields = ["kind", "name", "options"]
    list_display = ["name", "kind", "created_at"]
    list_filter = ["kind"]
    search_fields = ["name"]
    actions = ["check_hosts", row_action("remove", lambda caller, row: infra_actions.remove_infra(caller, row.name))]

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_readonly_fields(self, request: HttpRequest, obj: Infra | None = None) -> list[str]:
        return ["kind", "name"] if obj else []

    def save_model(self, request: HttpRequest, obj: Infra, form: Any, change: bool) -> None:
        obj.pk = infra_actions.save_infra(caller_of(request), obj.kind, obj.name, obj.options).pk

    @admin.action(description="Check")
    def check_hosts(self, request: HttpRequest, rows: QuerySet[Infra]) -> None:
        for row in rows:
            for finding in infra_actions.check_infra(caller_of(request), row.name):
                level = messages.SUCCESS if finding.ok else messages.ERROR
                messages.add_message(request, level, f"{row}, {finding.subject}: {finding.detail}")
