"""The app's configuration."""

from django.apps import AppConfig
from django.core import checks


class UsersConfig(AppConfig):
    name = "users"

    def ready(self) -> None:
        from users.policy import check_setting  # It imports models, which cannot be imported before ready().

        checks.register(check_setting)
