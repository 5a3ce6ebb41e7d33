"""Handles the forms and buttons on the pool pages. The pages themselves show jobs, so are in jobs/views/pools.py."""

from dataclasses import replace
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from pools import actions
from pools.access import get_pool, get_worker, require_pool_owner, visible_pools
from pools.apply import apply_pool, resize_pool, rollback
from pools.models import Pool, PoolVersion, Worker
from pools.secrets import are_withdrawn
from skyweb.base.web import file_editor
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.pages import redirect_back, server_url
from skyweb.base.wording import count
from skyweb.spec import Overrides, Problem, SpecError, parse
from skyweb.spec.limits import MAX_NUMBER, MAX_WORKERS
from users.access import caller_of, visible_workspaces
from users.secrets.unredact import restore_secrets

FILE_NAME = "pool.yaml"
NEW_FILE = "pool:\n  workers: 1\n\nresources:\n  cpus: 1\n\nsetup: |\n  echo 'This runs once on each worker.'\n"


class NameForm(forms.Form):
    name = forms.CharField(max_length=255)
    workspace = forms.CharField(required=False, max_length=255)


class SizeForm(forms.Form):
    workers = forms.IntegerField(min_value=0, max_value=MAX_WORKERS)


class RollbackForm(forms.Form):
    to = forms.IntegerField(min_value=1, max_value=MAX_NUMBER)


class SharedPathsForm(forms.Form):
    paths = forms.CharField(required=False, widget=forms.Textarea, help_text="One on each line, as PATH or PATH:ro.")

    def clean_paths(self) -> list[str]:
        return [line.strip() for line in self.cleaned_data["paths"].splitlines() if line.strip()]


class ApplyForm(file_editor.FileForm):
    # Required only in the browser, so that the live check of the file works before a name is typed.
    name = forms.CharField(
        label="Pool name", required=False, max_length=255, widget=forms.TextInput({"required": True})
    )
    workspace = forms.ChoiceField(required=False)
    mode = forms.ChoiceField(label="Replace workers", choices=PoolVersion.Mode.choices)


@require_POST
def create(request: HttpRequest) -> HttpResponse:
    pool = actions.create_pool(caller_of(request), **clean_or_refuse(NameForm(request.POST)))
    return redirect("pool", pool.name)


def apply(request: HttpRequest, pool: str | None = None) -> HttpResponse:
    caller = caller_of(request)
    caller.require_member("apply pools")
    if existing := get_pool(caller, pool) if pool else None:
        require_pool_owner(caller, existing)
    version = existing.version if existing else None
    initial = {"yaml": version.yaml, "mode": version.mode} if version else {"yaml": NEW_FILE}
    form = ApplyForm(request.POST if request.method == "POST" else None, initial=initial)
    workspaces = visible_workspaces(caller).order_by("name").values_list("name", "name")
    form.fields["workspace"].choices = [("", "Automatic"), *workspaces]  # type: ignore[attr-defined]

    def check() -> dict[str, Any]:
        text, overrides = _file_with_secrets(form, version)
        parsed = parse(text, FILE_NAME, overrides, as_pool=True)
        if parsed.unsupported:
            raise SpecError(*parsed.unsupported)
        same_name = None if pool else visible_pools(caller).filter(name=form.cleaned_data["name"]).first()
        taken = [f"Pool {same_name} exists. Applying replaces its file and its workers."] if same_name else []
        return {"valid": True, "warnings": [*taken, *parsed.warnings]}

    def perform() -> HttpResponse:
        given, (text, overrides) = form.cleaned_data, _file_with_secrets(form, version)
        uploads = version.uploads if version else {}
        applied, warnings = apply_pool(
            caller, pool or given["name"], text, FILE_NAME, overrides, uploads, given["mode"], given["workspace"]
        )
        _add_messages(request, f"Applied to pool {applied}.", warnings)
        return redirect("pool", applied.name)

    return file_editor.respond(request, form, "pools/apply.html", {"pool": existing}, check, perform)


@require_POST
def resize(request: HttpRequest, pool: str) -> HttpResponse:
    workers = clean_or_refuse(SizeForm(request.POST))["workers"]
    warnings = resize_pool(caller_of(request), _pool(request, pool), workers)
    _add_messages(request, f"Resized pool {pool} to {count(workers, 'worker')}.", warnings)
    return redirect_back(request, "pools")


@require_POST
def roll_back(request: HttpRequest, pool: str) -> HttpResponse:
    # The button names the version, so that a second click cannot go back further.
    number = clean_or_refuse(RollbackForm(request.POST))["to"]
    warnings = rollback(caller_of(request), _pool(request, pool), number)
    _add_messages(request, f"Rolled pool {pool} back to version {number}.", warnings)
    return redirect_back(request, "pool", pool)


@require_POST
def set_shared_paths(request: HttpRequest, pool: str) -> HttpResponse:
    actions.set_shared_paths(caller_of(request), _pool(request, pool), **clean_or_refuse(SharedPathsForm(request.POST)))
    messages.success(request, "Saved the shared paths. They apply to jobs that start from now on.")
    return redirect_back(request, "pool", pool)


@require_POST
def bring_down(request: HttpRequest, pool: str) -> HttpResponse:
    choices = {name: name in request.POST for name in ("force", "purge", "discard_unsaved")}
    actions.bring_down(caller_of(request), _pool(request, pool), **choices)
    messages.success(request, f"Bringing down pool {pool}.")
    return redirect("pools")


@never_cache
@require_POST
def create_join_token(request: HttpRequest, pool: str) -> HttpResponse:
    invitation = actions.create_join_token(caller_of(request), _pool(request, pool), server_url(request))
    return render(request, "pools/join.html", {"pool": pool, "invitation": invitation})


@require_POST
def revoke_join_token(request: HttpRequest, pool: str, token_id: str) -> HttpResponse:
    actions.revoke_join_token(caller_of(request), _pool(request, pool), int(token_id))
    messages.success(request, f"Revoked join token {token_id}. Workers that already joined with it are not affected.")
    return redirect_back(request, "pools")


@require_POST
def remove_worker(request: HttpRequest, pool: str, worker: str) -> HttpResponse:
    actions.remove_worker(caller_of(request), _worker(request, pool, worker), "discard_unsaved" in request.POST)
    messages.success(request, f"Removing worker {worker}.")
    return redirect_back(request, "pools")


def _file_with_secrets(form: ApplyForm, version: PoolVersion | None) -> tuple[str, Overrides]:
    """The form's file and overrides, with the secrets of `version` put back where the editor showed REDACTED."""
    text, overrides = form.cleaned_data["yaml"], form.overrides()
    if version is None or are_withdrawn(version):
        return text, overrides
    text, secrets = restore_secrets(text, version.yaml, version.spec, version.sealed_secrets, FILE_NAME)
    return text, replace(overrides, secrets=secrets | overrides.secrets)


def _add_messages(request: HttpRequest, done: str, warnings: list[Problem]) -> None:
    messages.success(request, done)
    for warning in warnings:
        messages.warning(request, str(warning))


def _pool(request: HttpRequest, name: str) -> Pool:
    return get_pool(caller_of(request), name)


def _worker(request: HttpRequest, pool: str, name: str) -> Worker:
    return get_worker(_pool(request, pool), name)
