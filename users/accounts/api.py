"""The API's routes for users."""

from typing import Literal

from django.http import HttpRequest, HttpResponse
from ninja import Field, Query, Router, Schema, Status

from skyweb.base.web.fields import Body, Text
from skyweb.base.web.openapi import CSV, TAKES_BYTES, returns
from skyweb.base.web.paging import Paging, list_of
from users.access import caller_of, get_user, visible_users
from users.accounts import actions, import_export
from users.accounts.replies import UserOut, user_out, users_out

router = Router(tags=["users"])
RoleName = Literal["admin", "user", "viewer"]


class UserIn(Body):
    username: Text
    password: Text | None = Field(None, description="Leave it out for a service account, or for single sign-on.")
    role: RoleName = "user"
    email: Text = ""
    service_account: bool = False


class UserChanges(Body):
    role: RoleName | None = None
    email: Text | None = None
    active: bool | None = None


class DeletedUser(Schema):
    unfinished_job_ids: list[int]


@router.get("/me", response=UserOut)
def show_me(request: HttpRequest) -> UserOut:
    return user_out(caller_of(request), caller_of(request).user)


@router.get("/users", response=list_of("users", UserOut))
def list_users(request: HttpRequest, paging: Query[Paging]) -> object:
    caller = caller_of(request)
    caller.require_admin("list users")
    return paging.page("users", visible_users(caller), lambda page: users_out(caller, page))


@router.post("/users", response={201: UserOut})
def create_user(request: HttpRequest, body: UserIn) -> Status[UserOut]:
    caller = caller_of(request)
    user = actions.create_user(caller, body.username, body.password, body.role, body.email, body.service_account)
    return Status(201, user_out(caller, user))


@router.get("/users.csv", openapi_extra=returns(CSV))
def export_users(request: HttpRequest, password_hashes: bool = False) -> HttpResponse:
    """Exports users as CSV. With `password_hashes`, a later import keeps their passwords.

    Protect such a file: anyone who has it can guess passwords offline, without limit.
    """
    return HttpResponse(
        import_export.export_users(caller_of(request), with_hashes=password_hashes), headers=import_export.CSV_HEADERS
    )


@router.post("/users.csv", response={201: import_export.Imported}, openapi_extra=TAKES_BYTES)
def import_users(request: HttpRequest, file_name: Text = "users.csv") -> Status[import_export.Imported]:
    """Imports the CSV file in the body. If any row is invalid, no user is created."""
    return Status(201, import_export.import_users(caller_of(request), request.body, file_name))


@router.get("/users/{username}", response=UserOut)
def show_user(request: HttpRequest, username: Text) -> UserOut:
    return user_out(caller_of(request), get_user(caller_of(request), username))


@router.patch("/users/{username}", response=UserOut)
def update_user(request: HttpRequest, username: Text, body: UserChanges) -> UserOut:
    caller = caller_of(request)
    return user_out(caller, actions.update_user(caller, username, body.role, body.email, body.active))


@router.delete("/users/{username}", response=DeletedUser)
def delete_user(request: HttpRequest, username: Text) -> dict[str, list[int]]:
    """Removes a user. Their jobs stay: running ones continue, and waiting ones are cancelled when they would start."""
    return {"unfinished_job_ids": actions.remove_user(caller_of(request), username)}
