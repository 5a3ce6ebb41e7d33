"""The dashboard's pages for secrets."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_POST

from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.pages import redirect_back
from skyweb.base.web.paging import page_of
from users import hookspecs
from users.access import Caller, caller_of, may_change_secret, visible_secrets
from users.models import Role, Secret
from users.secrets import actions, forms
from users.web.action_forms import render_forms_page


def secret_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page_forms = [] if caller.user.role == Role.VIEWER else [forms.SetSecret(request)]
    page = page_of(request, visible_secrets(caller).defer("sealed_value"))
    found = [(secret, may_change_secret(caller, secret)) for secret in page]
    return render_forms_page(request, "secrets", page_forms, secrets=found, page=page)


@require_POST
def delete_secret(request: HttpRequest, name: str) -> HttpResponse:
    caller, workspace = caller_of(request), request.POST.get("workspace") or None
    confirm(request, ask_to_delete(caller, actions.secret_to_change(caller, name, workspace)))
    actions.delete_secret(caller, name, workspace)
    messages.success(request, f"Deleted the secret {name}.")
    return redirect_back(request, "secrets")


def ask_to_delete(caller: Caller, secret: Secret) -> Question:
    losses = ["Its value is lost, and new jobs that refer to it will be refused."]
    losses += hookspecs.schedules_using(caller, "secret", str(secret), secret.workspace)
    return Question(f"Delete the secret {actions.describe(secret)}?", "Delete", losses)
