"""Finds provider classes by their entry points, and creates the provider of an infra."""

from importlib.util import find_spec

from cryptography.fernet import InvalidToken

from pools.models import LOCAL, Infra
from pools.providers.base import Provider, Stock
from pools.providers.missing import MissingProvider
from skyweb.base import plugins
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import NotFound, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import split_infra
from users.encryption import unseal


def kinds() -> list[str]:
    """Returns the kinds of infra that an admin can add."""
    others = sorted(plugins.discover("provider").keys() - {LOCAL})
    return [kind for kind in others if not issubclass(class_of(kind), MissingProvider)]


def class_of(kind: str) -> type[Provider]:
    """Returns the kind's provider class, or a MissingProvider if that cannot be loaded."""
    try:
        return plugins.load("provider", kind)
    except plugins.PluginError as error:
        return type(kind, (MissingProvider,), {"why": str(error)})


def is_fixed(kind: str) -> bool:
    """Whether `kind` is installed and has a fixed set of hosts, as `ssh` has."""
    return kind in plugins.discover("provider") and not class_of(kind).elastic


def require_kind(kind: str) -> type[Provider]:
    if kind == LOCAL or (kind not in plugins.discover("provider") and kinds()):
        raise Refused(f"kind: {kind!r} is not a kind of infra. Use {listed(kinds())}, or install its plugin.")
    if issubclass(provider := class_of(kind), MissingProvider):
        raise Refused(f"kind: {provider.why}")
    return provider


def require_library(kind: str) -> None:
    if (library := require_kind(kind).library) and not find_spec(library):
        raise Refused(
            f"{kind} infra needs an extra on the server: run `pip install '.[{kind}]'` in its clone, and restart."
        )


def provider_for(infra: str) -> Provider:
    """Returns the provider of the infra named `local` or `KIND/NAME`. Raises NotFound."""
    if infra == LOCAL:
        return class_of(LOCAL)(LOCAL, {})
    kind, name = split_infra(infra)
    if row := Infra.objects.filter(kind=kind, name=name).first():
        return provider_of(row)
    raise NotFound(f"No infra {infra} is set up. See `skyweb infra list`, or add it with `skyweb infra add`.")


def provider_of(row: Infra) -> Provider:
    stock = None if row.stock is None else from_json(list[Stock], row.stock)
    return class_of(row.kind)(str(row), row.options | credentials_of(row), stock)


def credentials_of(row: Infra) -> dict[str, str]:
    try:
        return unseal(row.sealed_options) if row.sealed_options else {}
    except InvalidToken:
        raise Refused(
            f"The server's key can no longer decrypt the credentials of {row}. An admin must add it again."
        ) from None
