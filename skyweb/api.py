"""The REST API: joins the apps' routers, and turns errors into replies. Routes need a token or session by default."""

import errno
import logging
import re
from dataclasses import asdict
from functools import cache
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse
from django.urls import get_script_prefix
from ninja import NinjaAPI, Schema
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.operation import Operation

import jobs.api
import jobs.listing.api
import jobs.logs.api
import jobs.notifications.api
import jobs.outputs.api.agents
import jobs.outputs.api.users
import jobs.queue.api
import jobs.schedules.api
import jobs.storage.api.commits
import jobs.storage.api.uploads
import jobs.storage.api.volumes
import jobs.usage.api
import pools.api
import users.api
import users.signin.api
from skyweb import API_VERSION, __version__
from skyweb.api_description import Description
from skyweb.base.errors import Refused
from skyweb.base.scheduler_status import SchedulerStatus
from skyweb.base.web.strict_requests import StrictParser, strict_operation, without_parameters
from skyweb.ops import plugin_apps, plugins
from skyweb.spec import SpecError
from users.signin.authentication import BearerToken, BrowserSession

logger = logging.getLogger(__name__)
_schema_of = cache(Description)


class Api(NinjaAPI):
    def get_openapi_schema(self, *, path_prefix: str | None = None, path_params: Any = None) -> Any:
        """Builds the schema only once, since that takes half a second.

        The path under which skyweb is served goes in `servers`, so that a generated client suits every server.
        """
        prefix = get_script_prefix()
        schema = _schema_of(self, path_prefix or self.get_root_path(path_params or {}).removeprefix(prefix))
        return schema | {"servers": [{"url": prefix.rstrip("/") or "/"}]}

    def get_openapi_operation_id(self, operation: Operation) -> str:
        """Builds the id from the view function's name, without Ninja's default prefix of the module's path.

        Generated clients name their methods after the id, so moving a view to another module must not change it.
        """
        return plugin_apps.prefix_of(operation.view_func.__module__) + operation.view_func.__name__


api = Api(
    title="skyweb",
    version=__version__,
    description="A request from this page is real. It runs as the signed-in user, or with the token in Authorize.",
    parser=StrictParser(),
    auth=[BearerToken(), BrowserSession()],
    urls_namespace="api",
    docs_decorator=without_parameters,
)
api.add_decorator(strict_operation, mode="view")
for module in (
    jobs.api,
    jobs.listing.api,
    jobs.queue.api,
    jobs.schedules.api,
    jobs.notifications.api,
    jobs.usage.api,
    jobs.logs.api,
    jobs.outputs.api.users,
    jobs.outputs.api.agents,
    jobs.storage.api.volumes,
    jobs.storage.api.uploads,
    jobs.storage.api.commits,
    pools.api,
    users.api,
    users.signin.api,
    plugins,
):
    api.add_router("", module.router)


class Health(Schema):
    status: str
    version: str
    api_version: int
    scheduler: str


@api.get("/health", auth=None, tags=["server"], response=Health)
def health(request: HttpRequest) -> dict[str, object]:
    """Answers 200 whenever this web process runs. `scheduler` is `alive` or `down`."""
    scheduler = "alive" if SchedulerStatus.read().alive else "down"
    return {"status": "healthy", "version": __version__, "api_version": API_VERSION, "scheduler": scheduler}


def _error(request: HttpRequest, status: int, detail: object, **more: object) -> HttpResponse:
    return api.create_response(request, {"detail": str(detail), **more}, status=status)


@api.exception_handler(Refused)
def refused(request: HttpRequest, error: Refused) -> HttpResponse:
    return _error(request, error.status, error)


@api.exception_handler(SpecError)
def bad_file(request: HttpRequest, error: SpecError) -> HttpResponse:
    return _error(request, 400, error, problems=[asdict(problem) for problem in error.problems])


@api.exception_handler(ValidationError)
def bad_field(request: HttpRequest, error: ValidationError) -> HttpResponse:
    # Report only the field and the rule that it broke, since the value may be a secret.
    places = (
        ".".join(str(part) for part in problem["loc"] if part not in ("body", "query")) for problem in error.errors
    )
    problems = (f"{place or 'body'}: {problem['msg']}." for place, problem in zip(places, error.errors, strict=True))
    return _error(request, 422, " ".join(problems))


@api.exception_handler(HttpError)
def http_error(request: HttpRequest, error: HttpError) -> HttpResponse:
    # Ninja raises this in place of any error of the parser, and drops that error's message.
    cause = error.__cause__
    return refused(request, cause) if isinstance(cause, Refused) else _error(request, error.status_code, error)


@api.exception_handler(AuthenticationError)
def not_signed_in(request: HttpRequest, error: AuthenticationError) -> HttpResponse:
    unexplained = str(error) == "Unauthorized"  # This is Ninja's default message, used when no reason was given.
    return _error(
        request, 401, "The token is missing, wrong, expired or revoked. Run `skyweb login`." if unexplained else error
    )


@api.exception_handler(RequestDataTooBig)
def too_large(request: HttpRequest, error: RequestDataTooBig) -> HttpResponse:
    return _error(request, 413, "A request's body may be 8 MiB at most.")


@api.exception_handler(OperationalError)
@api.exception_handler(InterfaceError)
@api.exception_handler(OSError)
def unavailable(request: HttpRequest, error: Exception) -> HttpResponse:
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or re.search("is full|No space", str(error))
    logger.warning("%s %s failed: %s", request.method, request.path, str(error).strip())
    if full:
        return _error(request, 507, "The server's disk is full, and nothing was changed. Ask an admin to free space.")
    return _error(request, 503, "The server cannot reach its database or its files at the moment. Try again.")
