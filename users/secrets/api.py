"""The API's routes for secrets."""

from django.http import HttpRequest
from ninja import Field, Query, Router, Status

from skyweb.base.web.fields import NO_NUL, Body, Name, Text
from skyweb.base.web.paging import Paging, list_of
from skyweb.spec.limits import MAX_VARIABLE_BYTES
from users.access import caller_of, visible_secrets
from users.secrets import actions
from users.secrets.replies import SecretOut, secret_out

router = Router(tags=["secrets"])


class SecretIn(Body):
    value: str = Field(max_length=MAX_VARIABLE_BYTES, pattern=NO_NUL)
    workspace: Name | None = None


@router.get("/secrets", response=list_of("secrets", SecretOut))
def list_secrets(request: HttpRequest, paging: Query[Paging]) -> object:
    """Lists the secrets that your jobs may use. No route returns a secret's value."""
    found = visible_secrets(caller_of(request)).defer("sealed_value")
    return paging.page("secrets", found, lambda page: list(map(secret_out, page)))


@router.put("/secrets/{name}", response=SecretOut)
def set_secret(request: HttpRequest, name: Text, body: SecretIn) -> SecretOut:
    """Stores a secret. `NAME` is personal, or belongs to `workspace` if given. `global.NAME` is for everyone."""
    return secret_out(actions.set_secret(caller_of(request), name, body.value, body.workspace))


@router.delete("/secrets/{name}", response={204: None})
def delete_secret(request: HttpRequest, name: Text, workspace: Text | None = None) -> Status[None]:
    actions.delete_secret(caller_of(request), name, workspace)
    return Status(204, None)
