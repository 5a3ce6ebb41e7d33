"""The dashboard's pages for secrets."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from users.access import caller_of, may_change_secret, visible_secrets
from users.models import Role
from users.secrets import actions, forms
from users.web.action_forms import render_forms_page


def secret_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page_forms = [] if caller.user.role == Role.VIEWER else [forms.SetSecret(request)]
    found = [(secret, may_change_secret(caller, secret)) for secret in visible_secrets(caller).defer("sealed_value")]
    return render_forms_page(request, "secrets", page_forms, secrets=found)


@require_POST
def delete_secret(request: HttpRequest, name: str) -> HttpResponse:
    actions.delete_secret(caller_of(request), name, request.POST.get("workspace") or None)
    messages.success(request, f"Deleted the secret {name}.")
    return redirect("secrets")
