from collections.abc import Sequence

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from skyweb.base.errors import Forbidden
from skyweb.base.web.pages import redirect_back, server_url
from skyweb.base.wording import listed
from users import forms, replies, server_settings
from users.access import (
    caller_of,
    get_user,
    get_workspace,
    may_change_secret,
    visible_secrets,
    visible_tokens,
    visible_users,
    visible_workspaces,
)
from users.actions import secrets, tokens, users, workspaces
from users.models import Role

MOST_TOKENS = 1000


def account(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    offered: list[forms.ActionForm] = [forms.EditOwnEmail(request, caller.user)]
    if caller.user.has_password or caller.is_admin:
        offered.append(forms.ChangePassword(request))
    return _page(request, "account", offered, account=replies.user_out(caller, caller.user))


def user_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("list users")
    offered = [forms.NewUser(request), forms.ImportUsers(request)]
    return _page(request, "users", offered, users=replies.users_out(caller, visible_users(caller)))


def user_detail(request: HttpRequest, username: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("manage users")
    user = get_user(caller, username)
    offered = [forms.EditUser(request, user), *[forms.ResetPassword(request, user)] * (not user.is_service)]
    return _page(request, "user", offered, account=replies.user_out(caller, user))


@require_POST
def remove_user(request: HttpRequest, username: str) -> HttpResponse:
    jobs = users.remove_user(caller_of(request), username)
    messages.success(request, f"Removed {username}.")
    if jobs:
        messages.warning(request, f"Of their unfinished jobs, only those that are running carry on: {listed(jobs)}.")
    return redirect("users")


def workspace_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    offered = [forms.NewWorkspace(request)] if caller.is_admin else []
    found = visible_workspaces(caller).order_by("name")
    return _page(request, "workspaces", offered, workspaces=replies.workspaces_out(found))


def workspace_detail(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    workspace = get_workspace(caller, name)
    offered = [forms.EditWorkspace(request, workspace)] if caller.is_admin else []
    return _page(request, "workspace", offered, workspace=replies.workspace_out(workspace))


@require_POST
def delete_workspace(request: HttpRequest, name: str) -> HttpResponse:
    workspaces.delete_workspace(caller_of(request), name)
    messages.success(request, f"Deleted workspace {name}.")
    return redirect("workspaces")


@never_cache
def token_list(request: HttpRequest) -> HttpResponse:
    """A new token is in the answer to the POST, since a redirect would need it stored somewhere."""
    caller, form = caller_of(request), forms.NewToken(request)
    issued = form.issued if form.succeeds() else None
    if issued:
        form = forms.NewToken(request, blank=True)
    elif (rotated := request.POST.get("rotate", "")).isdecimal() and len(rotated) < 19:
        issued = tokens.rotate_token(caller, int(rotated))
    found = visible_tokens(caller).filter(revoked_at=None).select_related("parent")[:MOST_TOKENS]
    context = {"forms": [form], "issued": issued, "tokens": found, "server_url": server_url(request)}
    return render(request, "users/tokens.html", context)


@require_POST
def revoke_token(request: HttpRequest, token_id: int) -> HttpResponse:
    messages.success(request, f"Revoked the token {tokens.revoke_token(caller_of(request), token_id)}.")
    return redirect_back(request, "tokens")


def secret_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    offered = [] if caller.user.role == Role.VIEWER else [forms.SetSecret(request)]
    found = [(secret, may_change_secret(caller, secret)) for secret in visible_secrets(caller).defer("sealed_value")]
    return _page(request, "secrets", offered, secrets=found)


@require_POST
def delete_secret(request: HttpRequest, name: str) -> HttpResponse:
    secrets.delete_secret(caller_of(request), name, request.POST.get("workspace") or None)
    messages.success(request, f"Deleted the secret {name}.")
    return redirect("secrets")


def show_settings(request: HttpRequest) -> HttpResponse:
    caller_of(request).require_admin("see the server's settings")
    return _page(request, "settings", [], groups=server_settings.effective())


def _page(request: HttpRequest, name: str, offered: Sequence[forms.ActionForm], **context: object) -> HttpResponse:
    if any(form.succeeds() for form in offered):
        return redirect(request.path)
    if request.method == "POST" and not any(form.is_bound for form in offered):
        raise Forbidden("Nothing was changed: this page has no such form for your role.")
    return render(request, f"users/{name}.html", {"forms": offered, **context})
