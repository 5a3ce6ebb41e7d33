"""The dashboard's pages for tokens."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.pages import server_url
from skyweb.base.web.paging import page_of
from skyweb.base.wording import listed
from users.access import Caller, caller_of, get_token, visible_tokens
from users.models import Token
from users.tokens import actions, forms
from users.tokens.revoke import with_descendants
from users.web.new_secrets import MINUTES, new_secret, redirect_with_secret


def token_list(request: HttpRequest) -> HttpResponse:
    caller, form = caller_of(request), forms.NewToken(request)
    if form.submit():
        return show_issued(request, [form.issued])
    found = visible_tokens(caller).filter(revoked_at=None).select_related("parent")
    context = {"forms": [form], "tokens": page_of(request, found), "server_url": server_url(request)}
    return render(request, "users/tokens.html", context | {"issued": new_secret(request), "minutes": MINUTES})


@require_POST
def rotate_token(request: HttpRequest, token_id: int) -> HttpResponse:
    caller = caller_of(request)
    confirm(request, ask_to_rotate(caller, get_token(caller, token_id)))
    return show_issued(request, [actions.rotate_token(caller, token_id)])


@require_POST
def revoke_token(request: HttpRequest, token_id: int) -> HttpResponse:
    caller = caller_of(request)
    confirm(request, ask_to_revoke(caller, get_token(caller, token_id)))
    messages.success(request, f"Revoked the token {actions.revoke_token(caller, token_id)}.")
    return redirect("tokens")


def show_issued(request: HttpRequest, issued: list[actions.Issued]) -> HttpResponse:
    shown = [
        {"name": one.token.name, "user": one.token.user.username, "secret": one.secret, "warnings": one.warnings}
        for one in issued
    ]
    return redirect_with_secret(request, shown, "tokens")


def ask_to_rotate(caller: Caller, token: Token) -> Question:
    return Question(f"Replace the token {token.name}, of {token.user}?", "Rotate", _what_ends_with(token))


def ask_to_revoke(caller: Caller, token: Token) -> Question:
    return Question(f"Revoke the token {token.name}, of {token.user}?", "Revoke", _what_ends_with(token))


def _what_ends_with(token: Token) -> list[str]:
    made_with_it = Token.objects.filter(id__in=with_descendants([token.id]) - {token.id}, revoked_at=None)
    names = listed(made_with_it.order_by("id").values_list("name", flat=True))
    return ["It stops working at once.", *[f"So do the tokens that were made with it: {names}."] * bool(names)]
