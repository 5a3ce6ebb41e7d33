"""`skyweb workspaces`: workspaces and their members."""

import click

from skyweb.cli.options import NAME, ListingGroup, confirm, connect, name_argument, output_option, yes_option
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, report, shorten

infra_option = click.option(
    "--allowed-infra",
    metavar="LIST",
    help="The infra that its pools may use: a list such as local,ssh/lab,aws, or any, or none.",
)


@click.group(cls=ListingGroup)
def workspaces() -> None:
    """Manage workspaces and their members."""


@workspaces.command("list")
@output_option
def list_workspaces(as_json: bool) -> None:
    """List the workspaces that you may see."""
    reply = connect().read_all("/workspaces")
    rows = ({key: shorten(text, 80) for key, text in _fields(one).items()} for one in reply["workspaces"])
    print_list(reply, as_json, rows, "No workspace is open to you. Ask an admin to add you to one.")


@workspaces.command()
@name_argument
@output_option
def show(name: str, as_json: bool) -> None:
    """Show a workspace, with all its members."""
    reply = connect().request("GET", f"/workspaces/{name}")
    if as_json:
        print_json(reply)
    else:
        print_fields(_fields(reply))


@workspaces.command()
@name_argument
@click.option("--private", is_flag=True, help="Let only its members and admins see the workspace.")
@click.option("--member", "members", metavar="USER", multiple=True, help="Add this user as a member. Repeatable.")
@infra_option
@output_option
def create(name: str, private: bool, members: tuple[str, ...], allowed_infra: str | None, as_json: bool) -> None:
    """Create a workspace."""
    body = {"name": name, "private": private, "members": members} | _infra_field(allowed_infra)
    report(connect().request("POST", "/workspaces", body), as_json, f"Created workspace {name}.")


@workspaces.command()
@name_argument
@click.option("--private/--open", default=None, help="Let only members and admins see it, or everyone.")
@infra_option
@output_option
def update(name: str, private: bool | None, allowed_infra: str | None, as_json: bool) -> None:
    """Change who sees a workspace, or where its pools may run."""
    if private is None and allowed_infra is None:
        raise click.UsageError("Give --private, --open or --allowed-infra.")
    body = {"private": private} | _infra_field(allowed_infra)
    report(connect().request("PATCH", f"/workspaces/{name}", body), as_json, f"Updated workspace {name}.")


@workspaces.command("add-member")
@name_argument
@click.argument("user", type=NAME)
@output_option
def add_member(name: str, user: str, as_json: bool) -> None:
    """Add a user to a workspace."""
    report(connect().request("PUT", f"/workspaces/{name}/members/{user}"), as_json, f"{user} is a member of {name}.")


@workspaces.command("remove-member")
@name_argument
@click.argument("user", type=NAME)
@output_option
def remove_member(name: str, user: str, as_json: bool) -> None:
    """Remove a user from a workspace. Their jobs in it continue."""
    reply = connect().request("DELETE", f"/workspaces/{name}/members/{user}")
    is_open = " It is open, so they still see it." * (not reply["private"])
    report(reply, as_json, f"{user} is not a member of {name}.{is_open}")


@workspaces.command()
@name_argument
@yes_option
def delete(name: str, yes: bool) -> None:
    """Delete a workspace that has no jobs and no pools."""
    confirm(f"Delete workspace {name}, with its secrets?", yes)
    connect().request("DELETE", f"/workspaces/{name}")
    notice(f"Deleted workspace {name}.")


def _infra_field(text: str | None) -> dict[str, list[str] | None]:
    if text is None:
        return {}
    if not (entries := text.lower().replace(",", " ").split()):
        raise click.UsageError("--allowed-infra is empty. Say `any` or `none`, or list the infra.")
    return {"allowed_infra": None if entries == ["any"] else [] if entries == ["none"] else entries}


def _fields(workspace: Reply) -> dict[str, str]:
    infra = workspace["allowed_infra"]
    return {
        "Workspace": workspace["name"],
        "Access": "private" if workspace["private"] else "open",
        "Infra": "any" if infra is None else ", ".join(infra) or "none",
        "Members": ", ".join(workspace["members"]),
    }
