"""The request fields that the API's routes for task files and pool files share."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import Field, create_model

from skyweb.base.web.fields import Body, Digest, Name, Text
from skyweb.spec.values import Overrides

if TYPE_CHECKING:
    OverrideFields = Body
else:
    # Built from Overrides, so that the API takes the same overrides as the CLI's flags. The parser validates them.
    OverrideFields = create_model(
        "OverrideFields",
        __base__=Body,
        **{field.name: (get_type_hints(Overrides)[field.name] | None, None) for field in fields(Overrides)},
    )


class FileEdits(OverrideFields):
    file_name: Text = Field("task.yaml", description="The name that error messages use for the file.")
    uploads: Annotated[dict[str, Digest], Field(max_length=10_000)] = Field(
        {}, description="Each local path, and the digest of its upload."
    )

    def overrides(self) -> Overrides:
        given: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(Overrides)}
        return Overrides(**{name: value for name, value in given.items() if value is not None})


class FileInput(FileEdits):
    workspace: Name | None = None
