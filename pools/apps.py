"""The app's configuration."""

from importlib import import_module

from django.apps import AppConfig


class PoolsConfig(AppConfig):
    name = "pools"

    def ready(self) -> None:
        import_module("pools.hooks")  # Importing the module registers its hooks. It needs the models to be loaded.
