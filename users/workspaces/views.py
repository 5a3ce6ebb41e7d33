"""The dashboard's pages for workspaces."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.paging import page_of
from skyweb.base.wording import listed
from users.access import Caller, caller_of, get_workspace, visible_workspaces
from users.models import Workspace
from users.web.action_forms import render_forms_page
from users.workspaces import actions, forms, replies


def workspace_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page_forms = [forms.NewWorkspace(request)] if caller.is_admin else []
    page = page_of(request, visible_workspaces(caller).order_by("name"))
    return render_forms_page(request, "workspaces", page_forms, workspaces=replies.workspaces_out(page), page=page)


def workspace_detail(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    workspace = get_workspace(caller, name)
    page_forms = [forms.EditWorkspace(request, workspace)] if caller.is_admin else []
    return render_forms_page(request, "workspace", page_forms, workspace=replies.workspace_out(workspace))


@require_POST
def delete_workspace(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("delete workspaces")
    confirm(request, ask_to_delete(caller, get_workspace(caller, name)))
    actions.delete_workspace(caller, name)
    messages.success(request, f"Deleted workspace {name}.")
    return redirect("workspaces")


def ask_to_delete(caller: Caller, workspace: Workspace) -> Question:
    actions.require_deletable(workspace)
    secrets = listed(workspace.secrets.order_by("name").values_list("name", flat=True))
    losses = [
        "Its settings, limits and list of members are lost.",
        *[f"So are its secrets: {secrets}."] * bool(secrets),
    ]
    return Question(f"Delete workspace {workspace}?", "Delete", losses)
