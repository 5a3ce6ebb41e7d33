"""`skyweb gpus`: the GPUs that are free, and those that can be rented."""

from typing import Any

import click

from skyweb.cli.formatting import hourly
from skyweb.cli.options import connect, output_option
from skyweb.cli.output import notice, print_json, print_table


@click.command()
@click.argument("name", required=False)
@output_option
def gpus(name: str | None, as_json: bool) -> None:
    """List free GPUs, and the prices of GPUs to rent.

    Give a NAME, such as A100, to list only that model.
    """
    reply = connect().request("GET", "/gpus", gpu=name)
    for infra, error in reply["errors"].items():
        notice(f"Warning: {infra}: {error}")
    if as_json:
        return print_json(reply)
    tables: dict[tuple[str, ...], list[list[Any]]] = {
        ("POOL", "GPU", "FREE GPUS"): [[one["pool"], one["gpu"], _free(one, "gpus")] for one in reply["pools"]],
        ("INFRA", "NODE OR PARTITION", "GPU", "FREE GPUS", "FREE CPUS", "FREE GIB"): [
            [one["infra"], one["place"], one["gpu"], *(_free(one, what) for what in ("gpus", "cpus", "memory"))]
            for one in reply["nodes"]
        ],
        ("GPU", "INFRA", "INSTANCE TYPE", "CPUS", "GIB", "ON DEMAND", "SPOT", "PRICED ON"): [
            [
                *(f"{one['gpu']}:{one['gpus']}", one["infra"], one["instance_type"], f"{one['cpus']:g}"),
                *(f"{one['memory']:g}", hourly(one["hourly_cost"]), hourly(one["spot_hourly_cost"]), one["priced_on"]),
            ]
            for one in reply["rentals"]
        ],
    }
    shown = [(headings, rows) for headings, rows in tables.items() if rows]
    for index, (headings, rows) in enumerate(shown):
        click.echo("\n" * bool(index), nl=False)
        print_table(headings, rows)
    if not shown:
        notice(f"No {f'GPU like {name}' if name else 'GPUs'} here. `skyweb infra add` adds a cluster or a cloud.")
    return None


def _free(row: dict[str, Any], what: str) -> str:
    free = "?" if row[f"free_{what}"] is None else f"{round(row[f'free_{what}'], 1):g}"
    return f"{free} of {round(row[what], 1):g}" if row[what] else ""
