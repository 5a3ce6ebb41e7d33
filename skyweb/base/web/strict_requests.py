"""Refuses input that django-ninja would ignore. A misspelt filter would otherwise select everything."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from django.http import HttpRequest, JsonResponse, QueryDict
from ninja.operation import Operation
from ninja.parser import Parser

from skyweb.base.errors import BadParameter, Refused
from skyweb.spec.problems import suggest

View = Callable[..., Any]


class StrictParser(Parser):
    """Says where a body's JSON is broken, and refuses a repeated field, of which only the last would count."""

    def parse_body(self, request: HttpRequest) -> Any:
        try:
            return json.loads(request.body, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise Refused(f"The body is not valid JSON. {error}.") from None


def strict_operation(run: View) -> View:
    """Makes an operation refuse unknown parameters and unexpected bodies. Pass it to `add_decorator(mode="view")`.

    The check runs after authentication, and before django-ninja parses the declared parameters.
    """
    operation: Operation = inspect.unwrap(run).__self__
    sources: dict[object, Any] = {model.__ninja_param_source__: model for model in operation.models}
    names = getattr(sources.get("query"), "__ninja_flatten_map__", {})
    lists = getattr(sources.get("query"), "__ninja_collection_fields__", [])
    reads_body = (
        sources.keys() & {"body", "form", "file"}
        or "requestBody" in (operation.openapi_extra or {})
        or not operation.include_in_schema
    )
    get_values = operation._get_values

    def checked_values(request: HttpRequest, *arguments: Any) -> dict[str, Any]:
        check_query(request.GET, names, lists)
        # An empty value probably comes from an unset shell variable. Using the parameter's default instead could delete
        # the wrong thing.
        if request.method == "DELETE" and (empty := next((name for name in request.GET if not request.GET[name]), "")):
            raise BadParameter(f"{empty}: it is empty. Give it a value, or leave it out.")
        if not reads_body and (field := _first_field(request)):
            advice = f" Send it in the address, as ?{field}=." if field in names else ""
            raise BadParameter(f"{field[:100]}: this route takes no body.{advice}")
        return get_values(request, *arguments)

    operation._get_values = checked_values  # type: ignore[assignment,method-assign]
    return run


def without_parameters(view: View) -> View:
    """Refuses any query parameter. For the API's documentation views, which `strict_operation` does not cover."""

    @wraps(view)
    def checked(request: HttpRequest, **values: Any) -> Any:
        try:
            check_query(request.GET, ())
        except BadParameter as error:
            return JsonResponse({"detail": str(error)}, status=error.status)
        return view(request, **values)

    return checked


def check_query(query: QueryDict, names: Collection[str], lists: Collection[str] = ()) -> None:
    for name, values in query.lists():
        if name not in names:
            advice = suggest(name, names) if names else "this route takes none"
            raise BadParameter(f"{name[:100]}: no such parameter; {advice}{'' if advice.endswith('?') else '.'}")
        if len(values) > 1 and name not in lists:
            raise BadParameter(f"{name}: give it only once.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise BadParameter(f"{name[:100]}: give it only once.")
    return fields


def _first_field(request: HttpRequest) -> str:
    """The name of the first field in a JSON or form body, "body" for other JSON, or "" if it holds nothing."""
    if request.headers.get("Content-Length", "") in ("", "0") and "Transfer-Encoding" not in request.headers:
        # Do not read an empty body: that fails if the client has disconnected, as a timed-out health check has.
        return ""
    try:
        # The CSRF check may have consumed a multipart body, so read its fields from request.POST.
        fields = request.POST if request.content_type == "multipart/form-data" else json.loads(request.body or "{}")
    except (ValueError, RecursionError):
        fields = QueryDict(request.body)
    if not isinstance(fields, dict):
        return "body" if fields else ""
    return next((name for name in fields if name != "csrfmiddlewaretoken"), "")
