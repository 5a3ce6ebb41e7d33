"""Bounded types for API input. They also refuse NUL and lone surrogates, which the databases cannot all store."""

from typing import Annotated

from ninja import Schema
from ninja.params.models import ParamModel
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

# Build each route's validators on its first call. Building them all at import takes a seventh of the server's start.
_bases: list[type[BaseModel]] = [Schema, *ParamModel.__subclasses__()]
for _base in _bases:
    _base.model_config["defer_build"] = True

NO_NUL = r"^[^\x00]*$"
Text = Annotated[str, StringConstraints(max_length=255, pattern=NO_NUL)]
# For an optional name. An empty one probably comes from an unset shell variable, so it must not mean the default.
Name = Annotated[str, StringConstraints(min_length=1, max_length=255, pattern=NO_NUL)]
LongText = Annotated[str, StringConstraints(max_length=1 << 16, pattern=NO_NUL)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Id = Annotated[int, Field(ge=0, lt=1 << 63)]


class Body(Schema):
    """The base of request bodies. It refuses an unknown field, so that a misspelt one is not silently ignored."""

    model_config = ConfigDict(extra="forbid")
