"""Middleware that applies to every request, for pages and the API alike."""

from collections.abc import Callable

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from skyweb import API_VERSION, API_VERSION_HEADER, OLDEST_API_VERSION
from skyweb.base import compatibility

Respond = Callable[[HttpRequest], HttpResponseBase]

API_PREFIX = "/api/v1/"
SHOWS_PAGE = "skyweb.shows_page"  # A key of request.META, set when an error of the API is a page for a browser.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self';"
    " frame-ancestors 'none'"
)


def content_security_policy(respond: Respond) -> Respond:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        response = respond(request)
        response["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        return response

    return middleware


def api_errors_as_json(respond: Respond) -> Respond:
    """Rewrites Django's own error responses under the API prefix, such as a 404 for an unknown route, as JSON."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        response = respond(request)
        if request.META.get(SHOWS_PAGE):
            return response
        failed = response.status_code >= 400 and "json" not in response.get("Content-Type", "")
        if failed and request.path_info.startswith(API_PREFIX) and isinstance(response, HttpResponse):
            response.content = JsonResponse({"detail": _error_detail(response)}).content
            response["Content-Type"], response["Content-Length"] = "application/json", len(response.content)
        return response

    return middleware


def compatible_clients_only(respond: Respond) -> Respond:
    """Refuses an unsupported API version before routing, since such a client may call a route that does not exist."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if not (client_version := request.headers.get(API_VERSION_HEADER, "").strip()):
            return respond(request)
        if client_version.isdecimal() and len(client_version) < 10:
            problem = compatibility.mismatch("client", int(client_version), OLDEST_API_VERSION, API_VERSION)
        else:
            problem = f"{API_VERSION_HEADER} must be a whole number, such as {API_VERSION}."
        return JsonResponse({"detail": problem}, status=400) if problem else respond(request)

    return middleware


def health_at_any_host(respond: Respond) -> Respond:
    """Exempts the health check from SKYWEB_ALLOWED_HOSTS, since load balancers call it by an internal address."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if request.path_info == f"{API_PREFIX}health":
            request.META["HTTP_HOST"] = "localhost"
            # Every page polls this. With a session that had just been replaced, the reply would delete the new cookie.
            request.COOKIES = {}
        return respond(request)

    return middleware


def no_null_characters(respond: Respond) -> Respond:
    """Refuses NUL in a URL, form or cookie. Django's admin and sessions would pass it to PostgreSQL, which fails."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        is_api = request.path_info.startswith(API_PREFIX)  # API bodies are JSON, even when curl labels them as forms.
        texts = [request.path, *request.COOKIES.values()]
        for fields in [request.GET] if is_api else [request.GET, request.POST]:
            texts += (text for name, values in fields.lists() for text in (name, *values))
        if not any("\0" in text for text in texts):
            return respond(request)
        detail = "Null characters are not allowed in an address, a form or a cookie."
        if is_api:
            return JsonResponse({"detail": detail}, status=400)
        return HttpResponse(detail, status=400, content_type="text/plain")

    return middleware


def _error_detail(response: HttpResponse) -> str:
    return {
        400: "The request is malformed, or its Host is in neither SKYWEB_PUBLIC_URL nor SKYWEB_ALLOWED_HOSTS.",
        404: f"There is no such route. {settings.URL_PREFIX}{API_PREFIX}docs lists them.",
        405: f"This route takes only {', '.join(sorted(response.get('Allow', '').split(', ')))}.",
        500: "This is a bug in skyweb. The server's log says where.",
    }.get(response.status_code, response.reason_phrase)
