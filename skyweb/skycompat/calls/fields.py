"""The field types and the parts of a body that several calls share."""

from typing import Annotated

from pydantic import BaseModel, Field

from jobs.access import MAX_TARGETS
from skyweb.base.web.fields import Digest, Id, Text

Count = Annotated[int, Field(ge=0, le=10**9)]
JobIds = Annotated[list[Id], Field(max_length=MAX_TARGETS)]


class Configuration(BaseModel):
    """All that counts of the user's ~/.sky/config.yaml."""

    active_workspace: Text | None = None


class WithFiles(BaseModel):
    file_mounts_blob_id: Digest | None = None
    override_skypilot_config: Configuration | None = None

    @property
    def workspace(self) -> str | None:
        return (self.override_skypilot_config or Configuration()).active_workspace
