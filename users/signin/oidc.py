"""Sign-in by OpenID Connect. allauth runs the protocol, and this module decides who is admitted and as which user.

The module is imported only when OIDC is configured.
"""

import logging
from itertools import chain, count
from typing import Any

from allauth.account.models import EmailAddress
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter, get_adapter
from allauth.socialaccount.models import SocialAccount, SocialApp, SocialLogin, SocialToken
from allauth.socialaccount.providers.openid_connect import views as allauth_views
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET
from requests import RequestException

from skyweb.base.config.signin_settings import EVERYONE
from skyweb.base.database import writing
from skyweb.base.errors import Forbidden, Refused
from users import audit, usernames
from users.accounts.actions import MAX_EMAIL, create_sso_user
from users.models import User, fold
from users.signin import sessions
from users.signin.views import next_path, sign_in_page
from users.tokens.issue import digest_of

logger = logging.getLogger(__name__)
assert settings.OIDC
OIDC = settings.OIDC
PROVIDER = "sso"
# The session keeps the page that was asked for. allauth's copy is lost if a sign-in expires, or is refused.
NEXT_KEY = "sso_next"
# allauth raises LookupError or ValueError when the provider's reply lacks a field or is not JSON.
PROVIDER_ERRORS = (RequestException, LookupError, ValueError)


@login_not_required
@never_cache
@require_GET
def start(request: HttpRequest) -> HttpResponse:
    request.session[NEXT_KEY] = next_path(request)
    try:
        return get_adapter().get_provider(request, PROVIDER).redirect(request, "login", next_path(request))
    except PROVIDER_ERRORS as error:
        return _provider_failed(request, error)


@login_not_required
@never_cache
@require_GET
def finish(request: HttpRequest, provider_id: str) -> HttpResponse:
    try:
        return allauth_views.callback(request, provider_id)
    except PROVIDER_ERRORS as error:
        return _provider_failed(request, error)


class Adapter(DefaultSocialAccountAdapter):
    """Ends each OIDC sign-in by raising ImmediateHttpResponse, so that allauth never creates or links accounts."""

    def list_apps(self, request: HttpRequest, provider: str | None = None, client_id: str | None = None) -> list[Any]:
        options = {"server_url": OIDC.issuer, "scope": list(OIDC.scopes), "oauth_pkce_enabled": True}
        names = {"provider": "openid_connect", "provider_id": PROVIDER}
        return [SocialApp(**names, client_id=OIDC.client_id, secret=OIDC.client_secret, settings=options)]

    def pre_social_login(self, request: HttpRequest, sociallogin: SocialLogin) -> None:
        replies = sociallogin.account.extra_data
        id_token, userinfo = replies["id_token"], replies.get("userinfo", {})
        if userinfo.get("sub", id_token["sub"]) != id_token["sub"]:
            raise ValueError("its ID token and its user info name different people")
        claims, user = id_token | userinfo, None
        try:
            _require_allowed(claims)
            user = _account_of(claims)
            sessions.require_can_sign_in(user)
        except Refused as error:
            audit.record_failed_sign_in(request, user, f"single sign-on as {_suggested_name(claims)}")
            raise ImmediateHttpResponse(_try_again_page(request, error, error.status)) from None
        sessions.start_session(request, user, "single sign-on")
        raise ImmediateHttpResponse(redirect(sociallogin.state.get("next") or "overview"))

    def on_authentication_error(self, request: HttpRequest, provider: Any, **details: Any) -> None:
        if error := details.get("exception"):
            raise ImmediateHttpResponse(_provider_failed(request, error))
        refusal = "Single sign-on was refused or has expired. Try again."
        raise ImmediateHttpResponse(_try_again_page(request, refusal, 403))


def _require_allowed(claims: dict[str, Any]) -> None:
    """Refuses a person outside the allowed email domains or groups, at every sign-in. Unverified emails are ignored."""
    domains = OIDC.domains - EVERYONE
    if domains and _verified_email(claims).rpartition("@")[2].lower() not in domains:
        raise Forbidden("You have no verified e-mail address at a domain that this server admits. Ask an admin.")
    groups = claims.get(OIDC.groups_claim)
    if OIDC.groups and not any(group in (groups if isinstance(groups, list) else [groups]) for group in OIDC.groups):
        raise Forbidden("You are in no group that this server admits. Ask an admin.")


def _account_of(claims: dict[str, Any]) -> User:
    """Returns the user linked to the OIDC issuer and the `sub` claim, and creates one at the first sign-in.

    An existing account is never matched by name or email, since anyone who could choose those at the identity provider
    could then take it over.
    """
    identity = {"iss": OIDC.issuer, "sub": str(claims["sub"])}
    key = {"provider": "oidc", "uid": digest_of(" ".join(identity.values()))}
    with writing(wake=None):
        if link := SocialAccount.objects.filter(**key).first():
            return link.user
        if not (OIDC.domains or OIDC.groups):
            raise Forbidden(
                "You have no account here, and this server admits nobody new until an admin says whom."
                " Ask one to set SKYWEB_OIDC_ALLOWED_DOMAINS or SKYWEB_OIDC_ALLOWED_GROUPS."
                " SKYWEB_OIDC_ALLOWED_DOMAINS=* admits everyone at this issuer."
            )
        suggested = _suggested_name(claims)
        names = chain([suggested], (f"{suggested}-{number}" for number in count(2)))
        name = next(name for name in names if not User.objects.filter(folded_name=fold(name)).exists())
        user = create_sso_user(name, _verified_email(claims))
        SocialAccount.objects.create(**key, user=user, extra_data=identity)
        return user


def _suggested_name(claims: dict[str, Any]) -> str:
    return usernames.nearest_valid(str(claims.get("preferred_username") or _verified_email(claims) or claims["sub"]))


def _verified_email(claims: dict[str, Any]) -> str:
    email = str(claims.get("email", ""))
    is_verified = str(claims.get("email_verified")).lower() == "true"
    return email if is_verified and "@" in email and email.isprintable() and len(email) <= MAX_EMAIL else ""


def _provider_failed(request: HttpRequest, error: Exception) -> HttpResponse:
    logger.warning("Single sign-on at %s failed: %r", OIDC.issuer, error)
    return _try_again_page(request, "The sign-on provider gave no usable answer. The server's log says why.", 502)


def _try_again_page(request: HttpRequest, error: object, status: int) -> HttpResponse:
    return sign_in_page(request, error, status, request.session.get(NEXT_KEY))


# Hide allauth's tables from Django admin. The identity provider is configured only by environment variables, and
# editing a SocialAccount would let one person sign in as another.
for model in (EmailAddress, SocialAccount, SocialApp, SocialToken):
    if admin.site.is_registered(model):
        admin.site.unregister(model)

urlpatterns = [
    path("", start, name="sso"),
    path("callback/", finish, {"provider_id": PROVIDER}, name="openid_connect_callback"),
]
