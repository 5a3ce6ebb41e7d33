"""`skyweb manage migrate`: Django's command, but it refuses a database that is newer or half restored."""

from typing import Any

from django.core.management.commands import migrate

from skyweb.base.db import schema


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        schema.pending()  # Raises for a newer database, which Django would report as up to date.
        super().handle(*args, **options)
