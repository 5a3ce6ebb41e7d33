"""The field types and base models that the request bodies of several `sky` calls share."""

from typing import Annotated

from pydantic import BaseModel, Field

from jobs.access import MAX_TARGETS
from skyweb.base.web.fields import Digest, Id, Text

Count = Annotated[int, Field(ge=0, le=10**9)]
JobIds = Annotated[list[Id], Field(max_length=MAX_TARGETS)]


class Configuration(BaseModel):
    """The user's ~/.sky/config.yaml, as the `sky` client sends it. skyweb reads only `active_workspace`."""

    active_workspace: Text | None = None


class WithFiles(BaseModel):
    """The fields common to the calls that send a task file."""

    file_mounts_blob_id: Digest | None = None
    override_skypilot_config: Configuration | None = None

    @property
    def workspace(self) -> str | None:
        return (self.override_skypilot_config or Configuration()).active_workspace
