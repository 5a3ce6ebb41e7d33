"""The options of an `ssh` infra. Validation ensures that `ssh` cannot mistake any value for one of its flags."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from pools.providers.base import validate_options
from skyweb.base.errors import Refused

MAX_HOSTS = 500
_ERROR_MESSAGES = {
    "missing": "must be given",
    "extra_forbidden": "unknown key; a host takes ip, user, port and identity_file, and a set also takes hosts",
    "list_type": "must be a list, with `- ` before each host",
    "model_type": "must be a host's name, or a mapping with `ip`",
    "string_type": "must be text; put it in quotes",
}


def _host_name(text: str) -> str:
    with suppress(ValueError):
        if "%" not in text:
            return str(ipaddress.ip_address(text))
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,239}", text):
        raise ValueError(f"{text[:60]!r} is not a host name, an address or a name from the SSH configuration")
    return text


def _user_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._@-]{0,99}", text):
        raise ValueError(f"{text[:60]!r} is not a user name")
    return text


def _path(text: str) -> str:
    if not re.fullmatch(r"~?/[^\x00-\x1f]{1,1000}", text):
        raise ValueError(f"{text[:60]!r} must be a path on the server that starts with / or ~/")
    return str(Path(text).expanduser())


ServerPath = Annotated[str, AfterValidator(_path)]


class Login(BaseModel):
    """How to sign in to a host. A field that is None is taken from the SSH configuration."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    user: Annotated[str, AfterValidator(_user_name)] | None = Field(None, description="The user to sign in as.")
    identity_file: ServerPath | None = Field(None, description="A private key on the server's machine.")
    port: Annotated[int, Field(ge=1, le=65535)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_password(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("password"):
            raise ValueError("passwords are not used: skyweb signs in with a key and never needs sudo; remove it")
        return {key: value for key, value in given.items() if key != "password"}


class Host(Login):
    host: Annotated[str, AfterValidator(_host_name)] = Field(validation_alias=AliasChoices("host", "ip"))

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """Parses `[USER@]HOST[:PORT]`, with an IPv6 address in brackets if it has a port."""
        if not isinstance(given, str):
            return given
        user, _, place = given.strip().rpartition("@")
        match = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::([0-9]{1,9}))?", place)
        host, port = (match[1] or match[2] or "", match[3]) if match else (place, None)
        return {"host": host, "user": user or None, "port": port}

    @property
    def label(self) -> str:
        """The host's name in messages and in `Worker.host`."""
        if not self.port or self.port == 22:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SshOptions(Login):
    hosts: list[Host] = Field(min_length=1, max_length=MAX_HOSTS, description="[USER@]HOST[:PORT].")
    ssh_config: ServerPath | None = Field(
        None, description="A file on the server's machine to use instead of ~/.ssh/config."
    )
    allow_http: bool = Field(
        False, description="Trust the network: let hosts reach the server without TLS or a tunnel."
    )

    def by_label(self) -> dict[str, Host]:
        """Returns the hosts by label. Each inherits the infra's user, port and identity_file unless it sets them."""
        shared = self.model_dump(include=set(Login.model_fields))
        hosts = [host.model_copy(update=shared | host.model_dump(exclude_none=True)) for host in self.hosts]
        return {host.label: host for host in hosts}


def clean(given: object) -> dict[str, Any]:
    options = validate_options(SshOptions, given, _ERROR_MESSAGES)
    if len(options.by_label()) < len(options.hosts):
        raise Refused("hosts: a host is listed twice. List each once.")
    files = [("ssh_config", options.ssh_config), *(("identity_file", one.identity_file) for one in options.hosts)]
    for field, path in [*files, ("identity_file", options.identity_file)]:
        with suppress(OSError):
            if not path or Path(path).is_file():
                continue
        raise Refused(f"{field}: the server finds no file {path}. The path is read on the server's machine.")
    return options.model_dump(exclude_defaults=True)
