"""The `skyweb doctor` command, and its check of the settings."""

import difflib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import django
from django.conf import settings

from skyweb.cli.options import output_option
from skyweb.cli.output import print_json, print_table
from skyweb.client.login import home
from skyweb.ops.doctor import Result, remote, result_of

PREFIX = "SKYWEB_"
# SKYWEB_ environment variables that are valid, but do not show that this machine is a server: the client or the agent
# reads them, or they are set for jobs.
NON_SERVER_VARIABLES = {"HOME", "URL", "TOKEN", "DEBUG", "JOIN_TOKEN", "ATTEMPT", "OUTPUT", "HOSTS_FILE", "JOB", "POOL"}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@output_option
def doctor(as_json: bool) -> None:
    """Checks this machine's server, if it has one, and the saved login. Exits with 1 on a fault.

    On a server, run it as the server's user and with its variables.
    """
    results = list(_results())
    faulty = any(result.status == "fault" for result in results)
    if as_json:
        print_json({"ok": not faulty, "checks": [result._asdict() for result in results]})
    else:
        print_table(["CHECK", "STATUS", "DETAILS"], results)
    sys.exit(faulty)


def _results() -> Iterator[Result]:
    is_server = any(os.path.lexists(home() / name) for name in ("signing.key", "skyweb.sqlite3"))
    try:
        _load_settings()
    except Exception as error:  # Loading the settings imports plugins, which may raise anything.
        yield Result("settings", "fault", str(error))
    else:
        from skyweb.ops.doctor import server  # It needs Django to be set up.

        server_variables = server.variables() - NON_SERVER_VARIABLES
        yield from _variables(server_variables | NON_SERVER_VARIABLES)
        if is_server := is_server or any(os.environ.get(PREFIX + name) for name in server_variables):
            yield from server.checks()
    yield from remote.client_checks(is_server)


def _load_settings() -> None:
    """Sets Django up without creating the home, which loading the settings would do.

    The settings are loaded with a temporary home, and their paths are then changed to the real one.
    """
    real = home()
    with tempfile.TemporaryDirectory() as temporary_home:
        os.environ.update(DJANGO_SETTINGS_MODULE="skyweb.settings", SKYWEB_HOME=temporary_home)
        try:
            django.setup()
        finally:
            os.environ["SKYWEB_HOME"] = str(real)
    for name in dir(settings):
        if name.isupper() and isinstance(path := getattr(settings, name), Path) and path.is_relative_to(temporary_home):
            setattr(settings, name, real / path.relative_to(temporary_home))
    if isinstance(file := (database := settings.DATABASES["default"])["NAME"], Path):
        database["NAME"] = real / file.name


def _variables(known: set[str]) -> Iterator[Result]:
    names = (name for name in os.environ if name.upper().startswith(PREFIX))
    unknown = sorted(name for name in names if name.removeprefix(PREFIX) not in known)
    for name in unknown:
        near = difflib.get_close_matches(name.upper().removeprefix(PREFIX), known, n=1, cutoff=0.8)
        misspelt = near and f"{name} is not a setting, and is ignored. Did you mean {PREFIX}{near[0]}?"
        yield result_of("settings", "", misspelt, f"{name} is not a setting. Unset it, unless a plugin reads it.")
    if not unknown:
        yield Result("settings", "ok", "The settings load, and every SKYWEB_ variable is known.")


if __name__ == "__main__":
    doctor(prog_name="skyweb doctor")
