"""The fields with which a task or pool file arrives at the API."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import Field, create_model

from skyweb.base.web.fields import Body, Digest, Text
from skyweb.spec.values import Overrides

if TYPE_CHECKING:
    OverrideFields = Body
else:
    # Made from Overrides, so that the API takes exactly what the flags do. The parser checks the values.
    OverrideFields = create_model(
        "OverrideFields",
        __base__=Body,
        **{field.name: (get_type_hints(Overrides)[field.name] | None, None) for field in fields(Overrides)},
    )


class FileInput(OverrideFields):
    file_name: Text = Field("task.yaml", description="For messages.")
    workspace: Text | None = None
    uploads: Annotated[dict[str, Digest], Field(max_length=10_000)] = Field({}, description="Local path -> digest.")

    def overrides(self) -> Overrides:
        given: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(Overrides)}
        return Overrides(**{name: value for name, value in given.items() if value is not None})
