"""The API's routes for workspaces."""

from typing import Annotated

from django.http import HttpRequest
from ninja import Query, Router, Status
from pydantic import Field

from skyweb.base.web.fields import Body, Text
from skyweb.base.web.paging import Paging, list_of
from users.access import caller_of, get_workspace, visible_workspaces
from users.workspaces import actions
from users.workspaces.replies import WorkspaceOut, workspace_out, workspaces_out

router = Router(tags=["workspaces"])
Members = Annotated[list[Text], Field(max_length=actions.MAX_MEMBERS)]
Infra = Annotated[list[Text], Field(max_length=actions.MAX_INFRA)]


class WorkspaceIn(Body):
    name: Text
    private: bool = False
    members: Members = []
    allowed_infra: Infra | None = Field(None, description="`local`, `KIND` and `KIND/NAME`. Null allows any.")


class WorkspaceChanges(Body):
    private: bool | None = None
    members: Members | None = Field(None, description="Replaces the whole list of members.")
    allowed_infra: Infra | None = Field(None, description="Null allows any. Leave it out to change nothing.")


@router.get("/workspaces", response=list_of("workspaces", WorkspaceOut))
def list_workspaces(request: HttpRequest, paging: Query[Paging]) -> object:
    return paging.page("workspaces", visible_workspaces(caller_of(request)).order_by("name"), workspaces_out)


@router.post("/workspaces", response={201: WorkspaceOut})
def create_workspace(request: HttpRequest, body: WorkspaceIn) -> Status[WorkspaceOut]:
    return Status(201, workspace_out(actions.create_workspace(caller_of(request), **body.dict())))


@router.get("/workspaces/{workspace}", response=WorkspaceOut)
def show_workspace(request: HttpRequest, workspace: Text) -> WorkspaceOut:
    return workspace_out(get_workspace(caller_of(request), workspace))


@router.patch("/workspaces/{workspace}", response=WorkspaceOut)
def update_workspace(request: HttpRequest, workspace: Text, body: WorkspaceChanges) -> WorkspaceOut:
    return workspace_out(actions.update_workspace(caller_of(request), workspace, **body.dict(exclude_unset=True)))


@router.delete("/workspaces/{workspace}", response={204: None})
def delete_workspace(request: HttpRequest, workspace: Text) -> Status[None]:
    """Deletes the workspace and its secrets. Refused while it has jobs, pools, volumes or schedules."""
    actions.delete_workspace(caller_of(request), workspace)
    return Status(204, None)


@router.put("/workspaces/{workspace}/members/{username}", response=WorkspaceOut)
def add_member(request: HttpRequest, workspace: Text, username: Text) -> WorkspaceOut:
    return workspace_out(actions.set_membership(caller_of(request), workspace, username, True))


@router.delete("/workspaces/{workspace}/members/{username}", response=WorkspaceOut)
def remove_member(request: HttpRequest, workspace: Text, username: Text) -> WorkspaceOut:
    return workspace_out(actions.set_membership(caller_of(request), workspace, username, False))
