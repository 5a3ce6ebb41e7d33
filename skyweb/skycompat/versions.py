"""Which releases of the `sky` client are supported, and which SkyPilot version the server claims to be for each."""

import re

from django.http import HttpRequest

TESTED = {"0.13.0": 56, "0.14.1": 62}  # Release -> its API version.
NEWEST = "0.14.1"
OLDEST, OLDEST_API = "0.12.0", 41  # Earlier releases upload through a route that skyweb does not serve.
API_HEADER, RELEASE_HEADER = "X-SkyPilot-API-Version", "X-SkyPilot-Version"
TOO_OLD = (
    f"This `sky` client is too old for skyweb, which needs {OLDEST} or later and is tested with {' and '.join(TESTED)}."
    f' Upgrade it: pip install -U "skypilot=={NEWEST}"'
)


def is_too_old(request: HttpRequest) -> bool:
    return _api_version(request) < OLDEST_API


def shows_403_reason(request: HttpRequest) -> bool:
    """Whether the client prints the `detail` of a 403 response. Older clients print only the status code."""
    return _api_version(request) >= TESTED["0.14.1"]


def headers_for(request: HttpRequest) -> dict[str, str]:
    """Returns the response headers that say which SkyPilot version the server claims to be.

    A client older than NEWEST is told its own version, so that it uses all its features and does not ask the user to
    upgrade.
    """
    api, release = _api_version(request), request.headers.get(RELEASE_HEADER, "")
    if not (OLDEST_API <= api < TESTED[NEWEST] and re.fullmatch(r"[0-9][0-9a-z.]{0,30}", release)):
        api, release = TESTED[NEWEST], NEWEST
    return {API_HEADER: str(api), RELEASE_HEADER: release}


def _api_version(request: HttpRequest) -> int:
    # The client omits this header on uploads, and while it polls for a login.
    header = request.headers.get(API_HEADER, "")
    return int(header) if re.fullmatch("[0-9]{1,9}", header) else TESTED[NEWEST]
