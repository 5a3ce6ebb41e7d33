"""Refuses what django-ninja would ignore in a request. A misspelt filter would otherwise select everything."""

import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from typing import Any

from django.http import HttpRequest, JsonResponse, QueryDict
from ninja.operation import Operation

from skyweb.base.errors import BadParameter
from skyweb.spec.report import suggest

View = Callable[..., Any]


def strict_operation(run: View) -> View:
    """For `add_decorator(mode="view")`. It checks after authentication, and before the declared values are read."""
    operation: Operation = inspect.unwrap(run).__self__  # type: ignore[attr-defined]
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
        if not reads_body and (field := _first_field(request.body)):
            advice = f" Send it in the address, as ?{field}=." if field in names else ""
            raise BadParameter(f"{field[:100]}: this route takes no body.{advice}")
        return get_values(request, *arguments)

    operation._get_values = checked_values  # type: ignore[assignment,method-assign]
    return run


def without_parameters(view: View) -> View:
    """For the views that describe the API, which are not operations."""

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


def _first_field(body: bytes) -> str:
    with suppress(ValueError, RecursionError):
        if body and isinstance(fields := json.loads(body), dict):
            return next(iter(fields), "")
    return ""
