"""The dashboard's pages for tokens."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from skyweb.base.web.pages import redirect_back, server_url
from users.access import caller_of, visible_tokens
from users.tokens import actions, forms

MAX_TOKENS = 1000


@never_cache
def token_list(request: HttpRequest) -> HttpResponse:
    """Lists tokens. A new one is shown in the POST's own response, since a redirect would mean storing its secret."""
    caller, form = caller_of(request), forms.NewToken(request)
    issued = form.issued if form.submit() else None
    if issued:
        form = forms.NewToken(request, blank=True)
    elif (rotated := request.POST.get("rotate", "")).isdecimal() and len(rotated) < 19:
        issued = actions.rotate_token(caller, int(rotated))
    found = visible_tokens(caller).filter(revoked_at=None).select_related("parent")[:MAX_TOKENS]
    context = {"forms": [form], "issued": issued, "tokens": found, "server_url": server_url(request)}
    return render(request, "users/tokens.html", context)


@require_POST
def revoke_token(request: HttpRequest, token_id: int) -> HttpResponse:
    messages.success(request, f"Revoked the token {actions.revoke_token(caller_of(request), token_id)}.")
    return redirect_back(request, "tokens")
