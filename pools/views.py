"""The events, forms and buttons of the pool pages. The pages that show jobs are in jobs/views/pools.py."""

from datetime import datetime

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST, require_safe

from pools import actions, forms, questions
from pools.access import get_pool, get_worker, require_pool_owner
from pools.apply import rollback
from pools.file_forms import EditPoolFile, NewPoolFile
from pools.models import Pool
from skyweb.base.database import writing
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web import file_editor
from skyweb.base.web.confirmation import confirm
from skyweb.base.web.pages import redirect_back, server_url
from skyweb.base.web.paging import page_of
from users.access import caller_of, get_workspace
from users.models import DEFAULT_WORKSPACE
from users.web.new_secrets import MINUTES, new_secret, redirect_with_secret

EVENTS_PER_PAGE = 200


@require_safe
def show_events(request: HttpRequest, pool: str, worker: str | None = None) -> HttpResponse:
    found = get_pool(caller_of(request), pool)
    row = get_worker(found, worker) if worker else None
    page = page_of(request, (row or found).events.order_by("-id"), EVENTS_PER_PAGE)
    return render(request, "pools/events.html", {"pool": found, "worker": row, "page": page})


@require_POST
def create(request: HttpRequest) -> HttpResponse:
    caller_of(request).require_member("make pools")
    get_workspace(caller_of(request), request.POST.get("workspace") or DEFAULT_WORKSPACE)  # A hidden one is not found.
    form = forms.NewEmptyPool(request)
    form.submit_or_refuse()
    return redirect("pool", form.created.name)


def apply(request: HttpRequest, pool: str | None = None) -> HttpResponse:
    caller_of(request).require_member("apply pools")
    existing = _own_pool(request, pool) if pool else None
    form = EditPoolFile(request, existing) if existing else NewPoolFile(request)

    def perform() -> HttpResponse:
        messages.success(request, form.perform())
        return redirect("pool", form.applied.name)

    return file_editor.respond(request, form, "pools/apply.html", {"pool": existing}, form.check, perform)


@require_POST
def resize(request: HttpRequest, pool: str) -> HttpResponse:
    forms.ResizePool(request, get_pool(caller_of(request), pool)).submit_or_refuse()
    return redirect_back(request, "pool", pool)


@require_POST
def set_shared_paths(request: HttpRequest, pool: str) -> HttpResponse:
    forms.SharePaths(request, get_pool(caller_of(request), pool)).submit_or_refuse()
    return redirect_back(request, "pool", pool)


@require_POST
def roll_back(request: HttpRequest, pool: str) -> HttpResponse:
    caller, found, to = caller_of(request), _own_pool(request, pool), request.POST.get("to", "")
    # The button names the version, so that a second click cannot go back further.
    if not (to.isdecimal() and len(to) < 10):
        raise Refused("Nothing was changed: this page is out of date. Reload it.")
    confirm(request, questions.ask_to_roll_back(caller, found, int(to)))
    warnings = rollback(caller, found, int(to))
    messages.success(request, f"Rolled pool {pool} back to version {to}.")
    for warning in warnings:
        messages.warning(request, str(warning))
    return redirect_back(request, "pool", pool)


@require_POST
def bring_down(request: HttpRequest, pool: str) -> HttpResponse:
    caller, purge = caller_of(request), "purge" in request.POST
    with writing():  # Nothing can start or be left unsaved between the question and the change.
        found = _own_pool(request, pool)
        confirm(request, questions.ask_to_bring_down(caller, found, purge))
        actions.bring_down(caller, found, force=True, purge=purge, discard_unsaved=True)
    messages.success(request, f"Bringing down pool {pool}.")
    return redirect("pools")


def join(request: HttpRequest, pool: str) -> HttpResponse:
    """A POST makes a join token, and redirects to the page that shows it."""
    found = _own_pool(request, pool)
    if request.method == "POST":
        made = actions.create_join_token(caller_of(request), found, server_url(request))
        return redirect_with_secret(request, [made.join_command, made.expires_at.isoformat()], "join-pool", pool)
    context: dict[str, object] = {"pool": pool, "minutes": MINUTES}
    if secret := new_secret(request):
        context |= {"command": secret[0], "expires_at": datetime.fromisoformat(secret[1])}
    return render(request, "pools/join.html", context)


@require_POST
def revoke_join_token(request: HttpRequest, pool: str, token_id: str) -> HttpResponse:
    caller, found = caller_of(request), _own_pool(request, pool)
    if not (token := found.join_tokens.filter(id=int(token_id)).first()):
        raise NotFound(f"Pool {pool} has no join token {token_id}.")
    confirm(request, questions.ask_to_revoke(caller, token))
    actions.revoke_join_token(caller, found, token.id)
    messages.success(request, f"Revoked join token {token_id}.")
    return redirect_back(request, "pools")


@require_POST
def remove_worker(request: HttpRequest, pool: str, worker: str) -> HttpResponse:
    caller = caller_of(request)
    with writing():  # Nothing can start or be left unsaved between the question and the change.
        found = get_worker(_own_pool(request, pool), worker)
        confirm(request, questions.ask_to_remove_workers(caller, [found]))
        actions.remove_worker(caller, found, discard_unsaved=True)
    messages.success(request, f"Removing worker {worker}.")
    return redirect_back(request, "pools")


def _own_pool(request: HttpRequest, name: str) -> Pool:
    pool = get_pool(caller_of(request), name)
    require_pool_owner(caller_of(request), pool)
    return pool
