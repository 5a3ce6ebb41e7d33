"""`skyweb users` and `skyweb audit`."""

import io
import os
import stat
from contextlib import suppress
from typing import BinaryIO

import click

from skyweb.cli import formatting
from skyweb.cli.options import (
    NAME,
    ListingGroup,
    confirm,
    connect,
    name_argument,
    output_option,
    read_secret,
    yes_option,
)
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, report

ROLE = click.Choice(["admin", "user", "viewer"], case_sensitive=False)
MAX_CSV_BYTES = 2 << 20  # Above the server's limit, so that the server refuses an oversized file and explains why.


@click.group(cls=ListingGroup)
def users() -> None:
    """Manage users and passwords."""


@users.command("list")
@output_option
def list_users(as_json: bool) -> None:
    """List the users."""
    reply = connect().read_all("/users")
    print_list(reply, as_json, map(_fields, reply["users"]), "No users.")


@users.command()
@click.argument("name", type=NAME, required=False)
@output_option
def show(name: str | None, as_json: bool) -> None:
    """Show a user. Without a NAME, show yourself."""
    reply = connect().request("GET", f"/users/{name}" if name else "/me")
    if as_json:
        print_json(reply)
    else:
        lockouts = (f"from {one['address']} until {formatting.local_time(one['until'])}" for one in _lockouts(reply))
        print_fields({**_fields(reply), "Locked out": ", ".join(lockouts)})


@users.command()
@name_argument
@click.option("--role", type=ROLE, default="user", show_default=True, help="The user's role.")
@click.option("--email", default="", help="The user's email address.")
@click.option("--no-password", is_flag=True, help="Set no password, for someone who uses single sign-on.")
@click.option("--service-account", is_flag=True, help="Create an account for a program, with tokens and no password.")
@output_option
def create(name: str, role: str, email: str, no_password: bool, service_account: bool, as_json: bool) -> None:
    """Add a user. Type the password at the prompt, or pipe it in."""
    client = connect()
    password = None if no_password or service_account else read_secret(f"Password for {name}", twice=True)
    body = {"username": name, "password": password, "role": role, "email": email, "service_account": service_account}
    reply = client.request("POST", "/users", body)
    hint = f" `skyweb tokens create NAME --user {reply['username']}` makes its token." * service_account
    report(reply, as_json, f"Added {reply['username']}, with the role {role}.{hint}")


@users.command()
@name_argument
@click.option("--role", type=ROLE, help="The new role.")
@click.option("--email", help="The new email address. An empty value removes it.")
@output_option
def update(name: str, role: str | None, email: str | None, as_json: bool) -> None:
    """Change a user's role or email address."""
    if role is None and email is None:
        raise click.UsageError("Give --role or --email.")
    report(connect().request("PATCH", f"/users/{name}", {"role": role, "email": email}), as_json, f"Updated {name}.")


@users.command()
@name_argument
@output_option
def deactivate(name: str, as_json: bool) -> None:
    """Refuse a user's sign-ins and tokens, until `activate`.

    The user's running jobs continue, and their other jobs wait.
    """
    report(connect().request("PATCH", f"/users/{name}", {"active": False}), as_json, f"Deactivated {name}.")


@users.command()
@name_argument
@output_option
def activate(name: str, as_json: bool) -> None:
    """Let a deactivated user back in."""
    report(connect().request("PATCH", f"/users/{name}", {"active": True}), as_json, f"Activated {name}.")


@users.command()
@name_argument
@yes_option
@output_option
def delete(name: str, yes: bool, as_json: bool) -> None:
    """Remove a user permanently. The history of their jobs is kept."""
    confirm(f"Remove {name}, with their tokens and personal secrets?", yes)
    reply = connect().request("DELETE", f"/users/{name}")
    jobs = formatting.id_ranges(reply["unfinished_job_ids"])
    report(reply, as_json, f"Removed {name}." + (jobs and f" Of these jobs, only the running ones carry on: {jobs}."))


@users.command("change-password")
def change_password() -> None:
    """Change your own password.

    To use stdin, give the old password on the first line and the new one on the second.
    """
    client = connect()
    old = read_secret("Current password") if client.request("GET", "/me")["has_password"] else ""
    client.request("PUT", "/me/password", {"old_password": old, "password": read_secret("New password", twice=True)})
    notice("Changed your password, and signed you out of browsers and other command lines.")


@users.command("reset-password")
@name_argument
def reset_password(name: str) -> None:
    """Set a user's password, and lift their lock-out. Type it at the prompt, or pipe it in."""
    client = connect()
    client.request("PUT", f"/users/{name}/password", {"password": read_secret(f"New password for {name}", twice=True)})
    notice(f"Set the password of {name}, and signed them out. Tokens that they made go on working.")


@users.command()
@name_argument
@output_option
def unlock(name: str, as_json: bool) -> None:
    """Lift the lock-out that follows too many wrong passwords."""
    client = connect()
    client.request("DELETE", f"/users/{name}/lockouts")
    report(client.request("GET", f"/users/{name}"), as_json, f"{name} is not locked out now.")


@users.command("import")
@click.argument("file", type=click.File("rb"))
@output_option
def import_users(file: BinaryIO, as_json: bool) -> None:
    """Add users from a CSV file, such as SkyPilot's export.

    If any row is invalid, nobody is added.

    Columns: username, password, password_hash, role, email, active, service_account.
    """
    reply = connect().request("POST", "/users.csv", file.read(MAX_CSV_BYTES), file_name=file.name[-255:])
    report(reply, as_json, f"Added {formatting.counted(len(reply['created']), 'user')}.")


@users.command("export")
@click.argument("file", type=click.File("wb", lazy=True), default="-")
@click.option("--password-hashes", is_flag=True, help="Include password hashes, so that an import keeps passwords.")
def export_users(file: BinaryIO, password_hashes: bool) -> None:
    """Write the users as CSV to FILE or stdout."""
    content = connect().export_users(password_hashes=password_hashes)
    if password_hashes:
        with suppress(io.UnsupportedOperation):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fchmod(file.fileno(), 0o600)
    file.write(content)


@click.command()
@click.option("--actor", help="Only what this user did.")
@click.option("--action", help="Only this action, such as `token.revoke`, or `token` for all token actions.")
@click.option("-l", "--limit", type=click.IntRange(1), default=50, show_default=True, help="How many entries to show.")
@output_option
def audit(actor: str | None, action: str | None, limit: int, as_json: bool) -> None:
    """Show who signed in and who changed what, newest first."""
    reply = connect().read_all("/audit", limit=limit, actor=actor, action=action)
    rows = (
        {
            "when": formatting.local_time(one["at"]),
            "who": one["actor"],
            "action": one["action"],
            "detail": one["detail"],
        }
        for one in reply["entries"]
    )
    print_list(reply, as_json, rows, "No entries match.")


def _lockouts(user: Reply) -> list[Reply]:
    return user.get("lockouts", [])  # An older server does not send them.


def _fields(user: Reply) -> Reply:
    return {
        "User": user["username"],
        "Role": user["role"],
        "Kind": "service account" if user["service_account"] else "person",
        "Status": "deactivated" if not user["active"] else "locked out" if _lockouts(user) else "active",
        "Email": user["email"],
        "Workspaces": ", ".join(user["workspaces"]),
        "Last sign-in": formatting.age(user["last_login"]),
    }
