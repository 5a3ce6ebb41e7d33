"""`skyweb tokens`: API tokens."""

import click

from skyweb.cli import formatting
from skyweb.cli.options import DURATION, ListingGroup, connect, output_option
from skyweb.cli.output import Reply, print_list, report

token_id_argument = click.argument("token_id", metavar="ID", type=click.IntRange(0))


@click.group(cls=ListingGroup)
def tokens() -> None:
    """Manage the API tokens of users and service accounts."""


@tokens.command("list")
@click.option("--user", help="List this user's tokens (admins only).")
@click.option("-u", "--all-users", is_flag=True, help="List everyone's tokens (admins only).")
@output_option
def list_tokens(user: str | None, all_users: bool, as_json: bool) -> None:
    """List your tokens."""
    reply = connect().read_all("/tokens", user=user, all_users=all_users)
    print_list(reply, as_json, map(_row, reply["tokens"]), "No tokens. Make one with `skyweb tokens create NAME`.")


@tokens.command()
@click.argument("name")
@click.option("--user", help="Create the token for this user (admins only).")
@click.option("--expires-in", type=DURATION, help="When the token expires, such as 4h or 90d. Default: never.")
@output_option
def create(name: str, user: str | None, expires_in: float | None, as_json: bool) -> None:
    """Create a token and print it. It cannot be shown again."""
    _print_new(connect().request("POST", "/tokens", {"name": name, "user": user, "expires_in": expires_in}), as_json)


@tokens.command()
@token_id_argument
@output_option
def rotate(token_id: int, as_json: bool) -> None:
    """Replace a token with a new one of the same name and lifetime."""
    _print_new(connect().request("POST", f"/tokens/{token_id}/rotate"), as_json)


@tokens.command()
@token_id_argument
@output_option
def revoke(token_id: int, as_json: bool) -> None:
    """Revoke a token.

    This also ends its log streams, and the tokens and browser sessions that were created with it.
    """
    reply = connect().request("DELETE", f"/tokens/{token_id}")
    report(reply, as_json, f"Revoked token {token_id} ({reply['name']}) of {reply['user']}.")


def _row(token: Reply) -> Reply:
    return {key: token[key] for key in ("id", "name", "user", "status")} | {
        "made": formatting.age(token["created_at"]),
        "last used": formatting.age(token["last_used_at"]) or "never",
        "expires": formatting.local_time(token["expires_at"]) or "never",
        "ends with": token.get("parent_id") or "",
    }


def _print_new(reply: Reply, as_json: bool) -> None:
    if not as_json:
        click.echo(reply["token"])
    report(reply, as_json, f"This is token {reply['id']} of {reply['user']}. It is not shown again.")
