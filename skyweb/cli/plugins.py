"""`skyweb plugins` and `skyweb log-stores`."""

import click

from skyweb.cli.formatting import age
from skyweb.cli.options import connect, output_option
from skyweb.cli.output import print_list


@click.command()
@output_option
def plugins(as_json: bool) -> None:
    """List the server's providers, policies, log stores and apps."""
    reply = connect().request("GET", "/plugins")
    rows = (
        {
            **{key: one[key] for key in ("name", "kind", "package", "version")},
            "commit": one["commit"] and one["commit"][:12],
            "details": one["error"] or ("in use" if one["in_use"] else None),
        }
        for one in reply["plugins"]
    )
    print_list(reply, as_json, rows, "The server has no plugins.")


@click.command("log-stores")
@output_option
def log_stores(as_json: bool) -> None:
    """Show how far behind each external log store is (admins only)."""
    reply = connect().request("GET", "/log-stores")
    rows = (
        {
            "name": one["name"],
            "waiting": f"{one['waiting_bytes']:,} bytes",
            "fell behind": age(one["behind_since"]),
            "sent": age(one["sent_at"]),
            "refused lines": one["refused_lines"],
            "last error": age(one["error_at"]),
            "details": one["error"],
        }
        for one in reply["log_stores"]
    )
    print_list(reply, as_json, rows, "No log store is set. SKYWEB_LOG_STORES names them, on the server.")
