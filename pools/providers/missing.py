"""A placeholder for a provider whose plugin is uninstalled or broken, so that the other infras keep working."""

from typing import Any, NoReturn

from pools.providers.base import Provider, ProviderError
from skyweb.base.errors import Refused


class MissingProvider(Provider):
    """The infra's running workers keep working, but no machine can be created, listed or removed."""

    why = ""  # Why the plugin could not be loaded. `registry.class_of` sets it on a subclass.

    def admit(self, *arguments: Any, **named: Any) -> NoReturn:
        raise Refused(self.why)

    def _fail(self, *arguments: Any, **named: Any) -> NoReturn:
        raise ProviderError(self.why)

    place = create = machines = remove = check = _fail
