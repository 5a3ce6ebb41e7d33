from typing import Any

from django.core.management.commands import migrate

from skyweb.base.db import schema


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        schema.pending()  # Django's own would call a newer database up to date.
        super().handle(*args, **options)
