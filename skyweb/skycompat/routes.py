"""Maps each path that the `sky` client calls to a handler, authenticates calls, and formats errors for the client."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from django.core.exceptions import RequestDataTooBig
from django.db import Error, InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from pydantic import BaseModel, ValidationError

from skyweb.base.errors import Forbidden, Refused, TooLarge
from skyweb.skycompat import outcomes, signin, uploads, versions
from skyweb.skycompat.calls import downloads, jobs, listings, pools, queue, requests
from skyweb.skycompat.task_files import without_positions
from skyweb.spec import SpecError

logger = logging.getLogger(__name__)

# Routes that need no credentials.
PUBLIC = {"GET api/health": signin.health, "GET api/v1/auth/token": signin.claim_token}
# Routes that return their result in the HTTP response, rather than a request id.
DIRECT: dict[str, Callable[..., HttpResponseBase]] = {
    "GET api/get": requests.get,
    "GET api/stream": requests.stream,
    "GET api/status": requests.status,
    "POST validate": jobs.validate,
    "GET upload_v2/blob": uploads.check_exists,
    "POST upload_v2": uploads.receive_chunk,
    "POST download": downloads.download,
}
# The routes in the next three tables store an Outcome and return a request id. Each maps to (request name, handler),
# and the client chooses how to decode the result by that name.
# Routes that change something. Once the change is committed they must not return 503, which the client would retry.
CHANGES: dict[str, tuple[str, Callable[..., outcomes.Outcome]]] = {
    "POST jobs/launch": ("jobs.launch", jobs.launch),
    "POST jobs/cancel": ("jobs.cancel", jobs.cancel),
    "POST jobs/pool_apply": ("jobs.pool_apply", pools.apply),
    "POST jobs/pool_down": ("jobs.pool_down", pools.down),
    "POST api/cancel": ("api_cancel", requests.cancel),
}
# Routes that wait for a job, or read logs.
WATCHES: dict[str, tuple[str, Callable[..., outcomes.Outcome]]] = {
    "POST jobs/logs": ("jobs.logs", jobs.logs),
    "POST jobs/wait": ("jobs.wait", jobs.wait),
    "POST jobs/download_logs": ("jobs.download_logs", jobs.download_logs),
    "POST jobs/pool_logs": ("jobs.pool_logs", pools.logs),
    "POST jobs/pool_sync-down-logs": ("jobs.pool_sync_down_logs", pools.download_logs),
}
# Routes that only read. Their outcomes are stored for just `outcomes.LISTING_LIFETIME`.
LISTINGS: dict[str, tuple[str, Callable[..., outcomes.Outcome]]] = {
    "POST optimize": ("optimize", jobs.optimize),
    "POST jobs/queue": ("jobs.queue", queue.old_queue),
    "POST jobs/queue/v2": ("jobs.queue_v2", queue.queue),
    "POST jobs/pool_status": ("jobs.pool_status", pools.status),
    "POST status": ("status", listings.empty),
    "POST serve/status": ("serve.status", listings.empty),
    "GET workspaces": ("workspaces.get", listings.workspaces),
    "GET enabled_clouds": ("enabled_clouds", listings.infra),
    "POST list_accelerators": ("list_accelerators", listings.gpus),
    "POST list_accelerator_counts": ("list_accelerator_counts", listings.gpu_counts),
    "GET volumes": ("volume_list", listings.volumes),
    "GET storage/ls": ("storage_ls", listings.storage),
    "POST cost_report": ("cost_report", listings.costs),
}
DEFERRED = CHANGES | WATCHES | LISTINGS
UNSUPPORTED = (
    "skyweb does not do this. It runs managed jobs and pools: use `sky jobs ...`,"
    " or the `skyweb` command for users, workspaces, infra and volumes."
)


def dispatch(request: HttpRequest, path: str) -> HttpResponseBase:
    try:
        response = _dispatch(request, f"{request.method} {path}")
    except Refused as error:
        response = JsonResponse({"detail": str(error)}, status=error.status)
    except (OperationalError, InterfaceError, OSError) as error:
        logger.warning("%s %s failed: %s", request.method, request.path, str(error).strip())
        response = JsonResponse({"detail": "skyweb cannot reach its database or its files just now."}, status=503)
    for name, value in versions.headers_for(request).items():
        response[name] = value
    return response


def _dispatch(request: HttpRequest, route: str) -> HttpResponseBase:
    if versions.is_too_old(request):
        return JsonResponse({"error": "version_mismatch", "message": versions.TOO_OLD}, status=400)
    if route in PUBLIC:
        return PUBLIC[route](request)
    if not (caller := signin.authenticate(request)):
        return JsonResponse({"detail": "Sign in first: sky api login -e ADDRESS/sky"}, status=401)
    request.auth = caller  # type: ignore[attr-defined]
    if route in DIRECT:
        return _call(DIRECT[route], request)
    if route not in DEFERRED:
        if versions.shows_403_reason(request):
            raise Forbidden(UNSUPPORTED)
        return outcomes.reply(request, "refused", outcomes.Outcome(UNSUPPORTED, error="ValueError"), is_listing=True)
    name, function = DEFERRED[route]
    try:
        outcome = _call(function, request)
    # Store the error as the call's outcome. For an HTTP error, the client would print only the status code.
    except (Refused, SpecError) as error:
        kind = "PermissionDeniedError" if isinstance(error, Forbidden) else "ValueError"
        message = without_positions(*error.problems) if isinstance(error, SpecError) else str(error)
        outcome = outcomes.Outcome(message, error=kind)
        if function in (jobs.logs, pools.logs):
            # Without --follow, the client never fetches the outcome, so the response itself must carry the message.
            if versions.shows_403_reason(request):
                raise Forbidden(message) from None
            outcome = outcomes.Outcome(message, message, kind)
    try:
        return outcomes.reply(request, name, outcome, route in LISTINGS)
    except (Error, OSError):
        if route not in CHANGES or outcome.error:
            raise
        # The change is committed, so reply 403. The client would retry a 503, and could launch a job twice.
        raise Forbidden(f"This was done, but skyweb could not store its reply. {outcome.text}") from None


def _call(function: Callable[..., Any], request: HttpRequest) -> Any:
    """Calls a handler with the query or JSON body, parsed by the pydantic model that its second parameter names.

    Unknown fields are ignored.
    """
    if not (model := _input_model(function)):
        return function(request)
    try:
        if request.method == "GET" or function is uploads.receive_chunk:
            return function(request, _validate(model.model_validate, request.GET.dict()))
        # Requiring JSON prevents CSRF: a browser does not send it to another site without a CORS preflight.
        if request.content_type != "application/json":
            raise Refused("The body must be application/json.")
        return function(request, _validate(model.model_validate_json, request.body))
    except RequestDataTooBig:
        raise TooLarge("A request's body may be 8 MiB at most.") from None


def _validate(validate: Callable[[Any], BaseModel], given: object) -> BaseModel:
    try:
        return validate(given)
    except ValidationError as error:  # Report the field and the rule but not the value, which may be a secret.
        problems = (f"{(problem['loc'] or ['body'])[0]}: {problem['msg']}." for problem in error.errors()[:10])
        raise Refused(" ".join(problems)) from None


@cache
def _input_model(function: Callable[..., Any]) -> type[BaseModel] | None:
    hints = get_type_hints(function)
    return next((hint for name, hint in hints.items() if name not in ("request", "return")), None)
