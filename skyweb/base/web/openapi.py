"""Declares the API's bodies and replies that are not JSON. Pass these to a route as `openapi_extra`."""

from typing import Any

Content = dict[str, Any]

BYTES: Content = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# Text must not have the format `binary`, or a generated Python client fails to read it.
TEXT: Content = {"text/plain": {"schema": {"type": "string"}}}
CSV: Content = {"text/csv": {"schema": {"type": "string"}}}
# This also serves for an uploaded CSV file, since openapi-python-client omits a route whose body is text.
TAKES_BYTES = {"requestBody": {"content": BYTES}}


def returns(content: Content, **more: object) -> dict[str, Any]:
    return {"responses": {200: {"content": content, **more}}}
