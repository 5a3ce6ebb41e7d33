"""The options that every cloud infra has."""

from pydantic import Field

from pools.providers.base import Options


class CloudOptions(Options):
    abandon_after: float = Field(
        1800,
        ge=1,
        le=604_800,
        description="Seconds after which an idle machine that cannot reach the server shuts itself down.",
    )
    regions: list[str]  # In order of preference. Each cloud's subclass redeclares this field to validate the names.
