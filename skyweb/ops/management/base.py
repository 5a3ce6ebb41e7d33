"""The base class of skyweb's management commands."""

import signal
import sys
from typing import Any

from django.core.management import BaseCommand, CommandError
from django.db import Error

from skyweb.base.errors import Refused


class PlainCommand(BaseCommand):
    """Reports expected errors without a traceback. SIGTERM raises KeyboardInterrupt, so that clean-up code runs."""

    requires_system_checks = []

    def run_from_argv(self, argv: list[str]) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            super().run_from_argv(argv)
        except (KeyboardInterrupt, EOFError):
            sys.exit("Stopped.")

    def execute(self, *args: Any, **options: Any) -> None:
        try:
            super().execute(*args, **options)
        except (Refused, OSError) as error:
            raise CommandError(error) from error
        except Error as error:
            raise CommandError(f"Cannot use the database: {str(error).strip()}") from error
