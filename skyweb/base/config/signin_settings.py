"""Reads the settings for proxies and single sign-on. docs/operations/authentication.md explains them."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from skyweb.base.config.environment import words

MIN_PROXY_SECRET_LENGTH = 16
# The value of `Oidc.domains` that lets all of the issuer's users sign in, even those with no email address.
EVERYONE = frozenset("*")
PUBLIC_URL_FORM = re.compile(
    r"(?P<origin>(?i:https?://([\w.-]+|\[[0-9a-f:]+\]))(:[0-9]{1,5})?)(?P<path>(/(?!\.\.?(/|$))[A-Za-z0-9._~-]+)*)"
)
# The server's own machine calls these without the public URL's path, so that path must not be mistaken for one.
LOCAL_ROUTES = ("/api/v1/", "/ws/agent/", "/ws/jobs/", "/agent.pyz/", "/metrics/")


@dataclass(frozen=True)
class Proxy:
    networks: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...] = ()
    secret: str = field(default="", repr=False)
    user_header: str = ""


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: tuple[str, ...]
    domains: frozenset[str]
    groups: frozenset[str]
    groups_claim: str


def public_url() -> tuple[str, str]:
    """Returns SKYWEB_PUBLIC_URL's origin, in the form of a browser's Origin header, and its path."""
    if not (url := _text("SKYWEB_PUBLIC_URL").rstrip("/")):
        return "", ""
    if not (parts := PUBLIC_URL_FORM.fullmatch(url)):
        raise ImproperlyConfigured(
            f"SKYWEB_PUBLIC_URL is {url!r}. Set it to https://HOST[:PORT][/PATH]."
            " The path may have ASCII letters, digits and . _ ~ -"
        )
    origin, path = parts["origin"].lower(), parts["path"]
    if path and any(route.startswith(f"{path}/") or f"{path}/".startswith(route) for route in LOCAL_ROUTES):
        raise ImproperlyConfigured(
            f"SKYWEB_PUBLIC_URL ends with {path}, which skyweb uses itself. Choose another path."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80"), path


def new_user_role() -> str:
    role = _text("SKYWEB_SSO_ROLE").lower() or "user"
    if role not in ("user", "viewer"):
        raise ImproperlyConfigured(f"SKYWEB_SSO_ROLE is {role!r}. Set it to user or viewer. Promote admins by hand.")
    return role


def proxy() -> Proxy:
    try:
        networks = tuple(ipaddress.ip_network(word, strict=False) for word in words("SKYWEB_TRUSTED_PROXIES"))
    except ValueError as error:
        raise ImproperlyConfigured(f"SKYWEB_TRUSTED_PROXIES: {error}. List addresses, such as 10.0.0.0/24.") from None
    secret, header = _text("SKYWEB_PROXY_SECRET"), _text("SKYWEB_PROXY_USER_HEADER")
    if (secret or header) and not networks:
        raise ImproperlyConfigured("The SKYWEB_PROXY_ settings need SKYWEB_TRUSTED_PROXIES: the proxy's address.")
    if not re.fullmatch(r"[A-Za-z0-9-]*", header):
        raise ImproperlyConfigured(f"SKYWEB_PROXY_USER_HEADER is {header!r}. Name a header, such as X-Forwarded-User.")
    if secret and not (len(secret) >= MIN_PROXY_SECRET_LENGTH and secret.isascii()):
        raise ImproperlyConfigured(f"SKYWEB_PROXY_SECRET needs {MIN_PROXY_SECRET_LENGTH} or more ASCII characters.")
    loopbacks = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]
    local = any(network.is_loopback or any(one in network for one in loopbacks) for network in networks)
    if header and local and not secret:
        raise ImproperlyConfigured(
            "SKYWEB_TRUSTED_PROXIES includes loopback, from where any job on this machine could claim to be an admin."
            " Set SKYWEB_PROXY_SECRET, and have the proxy send it as X-Skyweb-Proxy-Secret."
        )
    return Proxy(networks, secret, header)


def oidc() -> Oidc | None:
    prefix, required = "SKYWEB_OIDC_", ("ISSUER", "CLIENT_ID", "CLIENT_SECRET")
    given = {name.removeprefix(prefix): _text(name) for name in os.environ if name.startswith(prefix) and _text(name)}
    if not given:
        return None
    # Reject unknown names: otherwise a misspelt ALLOWED_ variable would silently let more people sign in.
    known = (*required, "SCOPES", "ALLOWED_DOMAINS", "ALLOWED_GROUPS", "GROUPS_CLAIM")
    if unknown := given.keys() - known:
        raise ImproperlyConfigured(f"{prefix}{min(unknown)} is not a setting. After {prefix}, use {', '.join(known)}.")
    if missing := [prefix + name for name in required if name not in given]:
        raise ImproperlyConfigured(f"Single sign-on also needs {' and '.join(missing)}.")
    if not all(map(find_spec, ("allauth", "jwt", "oauthlib", "requests"))):
        raise ImproperlyConfigured(f"{prefix}ISSUER is set, which needs the extra: pip install '.[sso]' in a checkout")
    issuer = given["ISSUER"].removesuffix("/.well-known/openid-configuration").rstrip("/")
    if not _is_https_or_loopback(issuer):
        raise ImproperlyConfigured(f"{prefix}ISSUER is {issuer!r}. Set it to the provider's https:// address.")
    domains = frozenset(domain.lower().lstrip("@") for domain in words(f"{prefix}ALLOWED_DOMAINS"))
    if domains != EVERYONE and any(not domain or "*" in domain for domain in domains):
        raise ImproperlyConfigured(
            f"{prefix}ALLOWED_DOMAINS is {given['ALLOWED_DOMAINS']!r}."
            " List whole domains, or give * alone for everyone at the issuer."
        )
    return Oidc(
        issuer,
        given["CLIENT_ID"],
        given["CLIENT_SECRET"],
        scopes=tuple(dict.fromkeys(["openid", "profile", "email", *words(f"{prefix}SCOPES")])),
        domains=domains,
        groups=frozenset(group.strip() for group in given.get("ALLOWED_GROUPS", "").split(",") if group.strip()),
        groups_claim=given.get("GROUPS_CLAIM", "groups"),
    )


def _is_https_or_loopback(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    on_loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and on_loopback))


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()
