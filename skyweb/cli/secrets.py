"""`skyweb secrets`: stored values that task files refer to by name."""

import sys
from typing import BinaryIO

import click

from skyweb.cli import formatting
from skyweb.cli.options import ListingGroup, confirm, connect, name_argument, output_option, yes_option
from skyweb.cli.output import notice, print_list, report
from skyweb.spec.limits import MAX_VARIABLE_BYTES

workspace_option = click.option("--workspace", help="The workspace that the secret belongs to.")


@click.group(cls=ListingGroup)
def secrets() -> None:
    """Manage stored secrets, which task files refer to by name."""


@secrets.command("list")
@output_option
def list_secrets(as_json: bool) -> None:
    """List the secrets that your jobs may use. Values are never shown."""
    reply = connect().read_all("/secrets")
    rows = (
        {key: one[key] for key in ("name", "scope", "workspace", "owner")}
        | {"updated": formatting.age(one["updated_at"])}
        for one in reply["secrets"]
    )
    print_list(reply, as_json, rows, "No secrets yet. Store one with `skyweb secrets set NAME`.")


@secrets.command("set", context_settings={"allow_extra_args": True})
@name_argument
@workspace_option
@click.option("--file", type=click.File("rb"), help="Read the value from this file.")
@output_option
def set_secret(name: str, workspace: str | None, file: BinaryIO | None, as_json: bool) -> None:
    """Store a secret. Type its value at the prompt, or pipe it in.

    The secret is your own, unless you pass --workspace. Name it global.NAME to share it with everyone.
    """
    if "=" in name or click.get_current_context().args:  # Keep NAME=value out of the URL, which a proxy may log.
        raise click.UsageError("Others can see a command's arguments. Give only NAME, and type or pipe in the value.")
    client = connect()
    if file or not sys.stdin.isatty():
        value = _read(file or sys.stdin.buffer)
    else:
        value = click.prompt(f"Value of {name}", hide_input=True, err=True)
    reply = client.request("PUT", f"/secrets/{name}", {"value": value, "workspace": workspace})
    report(reply, as_json, f"Stored the {reply['scope']} secret {reply['name']}.")


@secrets.command()
@name_argument
@workspace_option
@yes_option
def delete(name: str, workspace: str | None, yes: bool) -> None:
    """Delete a secret. Jobs that were already submitted keep its value."""
    confirm(f"Delete the secret {name}?", yes)
    connect().request("DELETE", f"/secrets/{name}", workspace=workspace)
    notice(f"Deleted the secret {name}.")


def _read(file: BinaryIO) -> str:
    from skyweb.spec.text import decode_text, trim_secret

    source = file.read(4 * MAX_VARIABLE_BYTES)  # A character takes up to 4 bytes.
    if file.read(1) or len(text := decode_text(source, file.name)) > MAX_VARIABLE_BYTES:
        raise click.ClickException(f"{file.name}: a secret holds at most {MAX_VARIABLE_BYTES:,} bytes.")
    return trim_secret(text)
