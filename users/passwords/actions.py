"""Changes and resets passwords.

A new password ends all of the user's sign-ins but the one that sets it, to lock out anyone who knew the old password.
Tokens from `skyweb login` and `sky api login` are revoked here. Django ends the browser sessions by itself, because
each is tied to the password's hash.
"""

from django.contrib.auth import SESSION_KEY, update_session_auth_hash
from django.contrib.auth.hashers import make_password
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.http import HttpRequest

from skyweb.base.database import writing
from skyweb.base.errors import Forbidden, Refused
from skyweb.spec.text import unfit_text
from users import audit
from users.access import Caller, caller_of, get_user
from users.models import Token, User
from users.password_hashes import MAX_PASSWORD, is_hash
from users.passwords.check import WrongPassword, check_password
from users.passwords.lockouts import forget_failures
from users.tokens.issue import SKY_LOGIN_NAME, SKYWEB_LOGIN_NAME, digest_of
from users.tokens.revoke import revoke_tokens
from users.tokens.verify import bearer_token


def change_password(request: HttpRequest, old_password: str, password: str) -> None:
    caller = caller_of(request)
    caller.require_own_credentials("change passwords")
    check_new_password(caller.user, password)
    if caller.user.has_password:
        try:
            # This check is throttled, so that a stolen session cannot be used to guess the password.
            check_password(request, caller.user.username, old_password)
        except WrongPassword:
            raise Forbidden("old_password: that is not your current password. An admin can reset it.") from None
    else:
        # Only an admin may set their own first password. A single sign-on user could otherwise set one, and keep access
        # after the identity provider has removed them.
        caller.require_admin("set an account's first password")
    _store_and_stay_signed_in(request, caller.user, password, "password.change")


def reset_password(request: HttpRequest, username: str, password: str) -> None:
    caller = caller_of(request)
    caller.require_admin("reset passwords")
    user = get_user(caller, username)
    check_new_password(user, password)
    _store_and_stay_signed_in(request, user, password, "password.reset")


def check_new_password(user: User, password: str) -> None:
    """Raises Refused unless `password` is acceptable as this user's new password."""
    if user.is_service:
        raise Refused("password: a service account has none. Give it a token.")
    if len(password) > MAX_PASSWORD or unfit_text(password) or "\n" in password:
        raise Refused(f"password: use one line of at most {MAX_PASSWORD} characters.")
    if is_hash(password):
        raise Refused("password: this is a hash. Give the password itself, or add the user with `skyweb users import`.")
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise Refused(f"password: {' '.join(error.messages)}") from None


def store_password(caller: Caller, user: User, password: str, action: str, own_token: str = "") -> None:
    """Stores the password, lifts the user's lock-outs, and revokes their command-line logins.

    The token whose secret is `own_token` is spared. `action` is the name to record in the audit log.
    """
    user.password = make_password(password)
    with writing(wake=None):
        User.objects.filter(id=user.id, removed_at=None).update(password=user.password)
        user.tokens.filter(purpose=Token.Purpose.SIGN_IN_LINK).delete()  # An unused link could start a session.
        # Filter by name to spare the token of `skyweb up`. It has `is_sign_in` too, but was not got with a password.
        logins = user.tokens.filter(is_sign_in=True, name__in=(SKYWEB_LOGIN_NAME, SKY_LOGIN_NAME))
        revoke_tokens(logins.exclude(digest=digest_of(own_token)).values_list("id", flat=True))
        forget_failures(user)
        audit.record(caller, action, user.username)


def _store_and_stay_signed_in(request: HttpRequest, user: User, password: str, action: str) -> None:
    store_password(caller_of(request), user, password, action, bearer_token(request))
    if request.session.get(SESSION_KEY) == str(user.id):
        update_session_auth_hash(request, user)
