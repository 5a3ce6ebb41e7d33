"""The app's configuration."""

from importlib import import_module

from django.apps import AppConfig


class JobsConfig(AppConfig):
    name = "jobs"

    def ready(self) -> None:
        import_module("jobs.hooks")  # Importing the module registers its hooks. It needs the models to be loaded.
