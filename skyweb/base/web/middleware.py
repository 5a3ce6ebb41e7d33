"""What holds for every reply, whichever view made it."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from skyweb import API_VERSION, API_VERSION_HEADER, OLDEST_API_VERSION
from skyweb.base import versions

Respond = Callable[[HttpRequest], HttpResponseBase]

API_PREFIX = "/api/v1/"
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
    """For the errors that Django answers before, or in place of, one of the API's operations."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        response = respond(request)
        failed = response.status_code >= 400 and "json" not in response.get("Content-Type", "")
        if failed and request.path.startswith(API_PREFIX) and isinstance(response, HttpResponse):
            response.content = JsonResponse({"detail": _detail(response)}).content
            response["Content-Type"], response["Content-Length"] = "application/json", len(response.content)
        return response

    return middleware


def compatible_clients_only(respond: Respond) -> Respond:
    """Before the route is looked up, since a newer client may ask for one that is not here."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if not (speaks := request.headers.get(API_VERSION_HEADER, "").strip()):
            return respond(request)
        if speaks.isdecimal() and len(speaks) < 10:
            problem = versions.mismatch("client", int(speaks), OLDEST_API_VERSION, API_VERSION)
        else:
            problem = f"{API_VERSION_HEADER} must be a whole number, such as {API_VERSION}."
        return JsonResponse({"detail": problem}, status=400) if problem else respond(request)

    return middleware


def health_at_any_host(respond: Respond) -> Respond:
    """A load balancer asks by an address that nobody would think to list in SKYWEB_ALLOWED_HOSTS."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if request.path == f"{API_PREFIX}health":
            request.META["HTTP_HOST"] = "localhost"
        return respond(request)

    return middleware


def no_null_characters(respond: Respond) -> Respond:
    """PostgreSQL cannot be handed one, and Django's admin and sessions pass on whatever they are sent."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        is_api = request.path.startswith(API_PREFIX)  # Its bodies are JSON, even when curl calls them forms.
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


def _detail(response: HttpResponse) -> str:
    return {
        400: "The request is malformed, or its Host is in neither SKYWEB_PUBLIC_URL nor SKYWEB_ALLOWED_HOSTS.",
        404: f"There is no such route. {API_PREFIX}docs lists them.",
        405: f"This route takes only {', '.join(sorted(response.get('Allow', '').split(', ')))}.",
        500: "This is a bug in skyweb. The server's log says where.",
    }.get(response.status_code, response.reason_phrase)
