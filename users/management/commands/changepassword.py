"""Replaces Django's `changepassword`, so that the change is validated and audited, and ends the user's logins."""

from argparse import ArgumentParser
from getpass import getpass
from typing import Any

from django.core.management import BaseCommand, CommandError

from skyweb.base.errors import Refused
from users.access import Caller, get_user
from users.models import OPERATOR, Role, User
from users.passwords.actions import check_new_password, store_password


class Command(BaseCommand):
    help = "Sets a user's password from the server's machine. Use it when no admin can sign in."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("username")

    def handle(self, *args: Any, username: str, **options: Any) -> str:
        operator = Caller(User(username=OPERATOR, role=Role.ADMIN))
        try:
            user = get_user(operator, username)
            if (password := getpass(f"New password for {user}: ")) != getpass("Again: "):
                raise Refused("The two passwords differ.")
            check_new_password(user, password)
        except (Refused, EOFError) as error:
            raise CommandError(str(error) or "No password was given.") from None
        store_password(operator, user, password, "password.reset")
        return f"Set the password of {user}, and signed them out. Tokens that they made go on working."
