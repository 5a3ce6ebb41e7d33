"""The app's configuration."""

from django.apps import AppConfig
from django.core import checks


class UsersConfig(AppConfig):
    name = "users"

    def ready(self) -> None:
        from users.policy import check_setting  # policy.py imports models, which must wait until ready().

        checks.register(check_setting)
