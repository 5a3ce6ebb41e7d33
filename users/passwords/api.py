"""The API's routes for passwords."""

from django.http import HttpRequest
from ninja import Field, Router, Status

from skyweb.base.web.fields import Body, Text
from users.access import caller_of
from users.passwords import actions, lockouts

router = Router(tags=["users"])


class PasswordIn(Body):
    password: Text


class PasswordChange(PasswordIn):
    old_password: Text = Field("", description="An admin who has no password yet leaves this out.")


@router.put("/me/password", response={204: None})
def change_password(request: HttpRequest, body: PasswordChange) -> Status[None]:
    """Changes your password, and ends your other browser sessions and logins. Tokens that you created still work."""
    actions.change_password(request, body.old_password, body.password)
    return Status(204, None)


@router.put("/users/{username}/password", response={204: None})
def reset_password(request: HttpRequest, username: Text, body: PasswordIn) -> Status[None]:
    """Sets a user's password, ends their browser sessions and logins, and lifts their lock-outs."""
    actions.reset_password(request, username, body.password)
    return Status(204, None)


@router.delete("/users/{username}/lockouts", response={204: None})
def unlock_user(request: HttpRequest, username: Text) -> Status[None]:
    """Forgets a user's failed sign-ins, so that they can use their password again at once."""
    lockouts.unlock_user(caller_of(request), username)
    return Status(204, None)
