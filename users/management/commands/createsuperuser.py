"""Django's `createsuperuser`, except that the email address is optional, and is never asked for."""

import os
from typing import Any

from django.contrib.auth.management.commands import createsuperuser


class Command(createsuperuser.Command):
    def add_arguments(self, parser: Any) -> None:
        super().add_arguments(parser)
        parser.set_defaults(email=os.environ.get("DJANGO_SUPERUSER_EMAIL", ""))
