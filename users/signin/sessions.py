"""Starts and ends browser sessions and command-line logins, and records them in the audit log."""

from datetime import timedelta

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.models import Session
from django.http import HttpRequest
from django.utils import timezone

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden
from users import audit
from users.access import PARENT_TOKEN_KEY, Caller
from users.models import Token, User
from users.tokens.issue import SKYWEB_LOGIN_NAME, store_token
from users.tokens.revoke import revoke_tokens
from users.web.client_address import describe_origin


def start_session(request: HttpRequest, user: User, method: str, parent_token_id: int | None = None) -> None:
    """Signs a browser in. `method` is for the audit log. With `parent_token_id`, the session ends with that token."""
    with writing(wake=None):
        Session.objects.filter(expire_date__lt=timezone.now()).delete()
        if request.session.get(PARENT_TOKEN_KEY):
            # Replace a session that has a parent token. Django would reuse its key for the new sign-in, and a stolen
            # copy of the old cookie would then outlive that token.
            request.session.flush()
        auth.login(request, user, backend="django.contrib.auth.backends.ModelBackend")
        request.session[PARENT_TOKEN_KEY] = parent_token_id
        record_sign_in(request, user, method)


def end_session(request: HttpRequest) -> None:
    with writing(wake="web"):  # The wake-up makes open streams recheck their session, and end.
        if isinstance(request.user, User):
            audit.record(Caller(request.user), "user.sign-out", f"browser, {describe_origin(request)}")
        auth.logout(request)


def create_login_token(request: HttpRequest, caller: Caller, digest: str, method: str) -> None:
    """Stores the token of a command-line login, by its digest. `method` is for the audit log."""
    user, lifetime = caller.user, timedelta(days=settings.LOGIN_DAYS)
    with writing(wake=None):
        if Token.objects.filter(digest=digest).exists():
            raise Conflict("This request has been approved already. Run `skyweb login` for a new one.")
        store_token(caller, user, SKYWEB_LOGIN_NAME, digest, lifetime, is_sign_in=caller.parent_token_id is None)
        record_sign_in(request, user, method)


def revoke_login_token(request: HttpRequest, caller: Caller, digest: str) -> None:
    caller.require_own_credentials("sign out: it ends with its job")
    with writing(wake="web"):
        revoke_tokens(caller.user.tokens.filter(digest=digest).values_list("id", flat=True))
        audit.record(caller, "user.sign-out", f"token, {describe_origin(request)}")


def record_sign_in(request: HttpRequest, user: User, method: str) -> None:
    with writing(wake=None):
        User.objects.filter(id=user.id).update(last_login=timezone.now())
        audit.record(Caller(user), "user.sign-in", f"{method}, {describe_origin(request)}")


def require_can_sign_in(user: User) -> None:
    """Refuses deactivated users, and service accounts, which may use only tokens."""
    if not user.is_active:
        raise Forbidden("This account is deactivated. Ask an admin.")
    if user.is_service:
        raise Forbidden("A service account has tokens only, and cannot sign a browser in.")
