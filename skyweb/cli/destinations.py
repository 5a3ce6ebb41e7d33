"""`skyweb destinations`: the addresses that notifications are sent to."""

import click

from skyweb.cli.formatting import age
from skyweb.cli.options import ListingGroup, confirm, connect, name_argument, output_option, read_secret, yes_option
from skyweb.cli.output import Reply, notice, print_list, report


@click.group(cls=ListingGroup)
def destinations() -> None:
    """Manage the addresses that notifications are sent to."""


@destinations.command("list")
@output_option
def list_destinations(as_json: bool) -> None:
    """List the destinations that your jobs may notify.

    Admins also see the last delivery, the number of queued messages and the last error.
    """
    reply = connect().request("GET", "/destinations")
    if_empty = "No destinations yet. An admin adds one with `skyweb destinations set NAME`."
    print_list(reply, as_json, map(_row, reply["destinations"]), if_empty)


@destinations.command("set", context_settings={"allow_extra_args": True})
@name_argument
@click.option("--webhook", is_flag=True, help="The URL is a signed webhook, not an Apprise URL.")
@click.option("--workspace", help="Let only this workspace use the destination.")
@click.option("--all-workspaces", is_flag=True, help="Open a destination that one workspace has to every workspace.")
@click.option("--keep-url", is_flag=True, help="Do not ask for the URL of an existing destination.")
@output_option
def set_destination(name: str, webhook: bool, keep_url: bool, as_json: bool, **scope: object) -> None:
    """Add a destination, or change one. It keeps what you do not give, such as its workspace.

    You are prompted for the URL and, with --webhook, for the signing secret. You can also pipe them in, one per line.
    """
    if click.get_current_context().args:
        raise click.UsageError("Others can see a command's arguments. Give only NAME, and type or pipe in the URL.")
    client = connect()
    body = {"url": "" if keep_url else read_secret("URL"), "secret": read_secret("Signing secret") if webhook else ""}
    reply = client.request("PUT", f"/destinations/{name}", body | scope)
    whose = f"workspace {reply['workspace']}" if reply["workspace"] else "every workspace"
    report(reply, as_json, f"Set {reply['name']} ({reply['kind']}) for {whose}. Try `skyweb destinations test {name}`.")


@destinations.command("test")
@name_argument
def send_test(name: str) -> None:
    """Send a test message to a destination."""
    connect().request("POST", f"/destinations/{name}/test")
    notice(f"Sending a test to {name}. `skyweb destinations` shows how it went.")


@destinations.command()
@name_argument
@yes_option
def delete(name: str, yes: bool) -> None:
    """Delete a destination and its unsent messages."""
    client = connect()
    for loss in client.request("GET", f"/destinations/{name}/losses")["warnings"]:
        notice(loss)
    confirm(f"Delete the destination {name}?", yes)
    client.request("DELETE", f"/destinations/{name}")
    notice(f"Deleted the destination {name}.")


def _row(one: Reply) -> Reply:
    row = {"name": one["name"], "kind": one["kind"], "workspace": one["workspace"] or "all"}
    if "waiting" in one:
        row |= {"delivered": age(one["delivered_at"]), "waiting": one["waiting"], "details": one["error"]}
    return row
