"""`skyweb usage`: GPU-hours, cost and the prices of owned machines."""

from typing import BinaryIO

import click

from skyweb.cli import formatting
from skyweb.cli.options import ListingGroup, connect, number_or_none, output_option, save_reply
from skyweb.cli.output import Reply, notice, print_json, print_list, print_table, report


@click.group(cls=ListingGroup)
def usage() -> None:
    """Show GPU-hours and cost, and set the prices of your own machines."""


@usage.command("list")
@click.option(
    "--by", multiple=True, help="Group by user (default), workspace, pool, label:KEY, hour, day or month. Repeatable."
)
@click.option("--since", help="The start: a date, a time, or an age such as 12h. Default: 30d.")
@click.option("--until", help="The end, written like --since. A date includes that whole day.")
@click.option(
    "--time-zone", help="The time zone of dates, times, days and months, such as Europe/Berlin. Default: UTC."
)
@click.option("--user", help="Only this user's jobs.")
@click.option("--workspace", help="Only this workspace.")
@click.option("-p", "--pool", help="Only this pool.")
@click.option("--label", metavar="KEY[=VALUE]", help="Only jobs with this label.")
@click.option("--csv", "file", type=click.File("wb", lazy=True), help="Write CSV to this file, or to stdout for -.")
@output_option
def list_usage(by: tuple[str, ...], file: BinaryIO | None, as_json: bool, **filters: str | None) -> None:
    """Show GPU-hours, CPU-hours and cost, including idle time."""
    query = {name: value for name, value in {"by": ",".join(by), **filters}.items() if value}
    if file:
        if as_json:
            raise click.UsageError("Choose one of --csv and -o json.")
        save_reply("/usage.csv", file, **query)
        return
    reply = connect().request("GET", "/usage", **query)
    if as_json:
        print_json(reply)
        return
    notice(f"From {formatting.local_time(reply['since'])} to {formatting.local_time(reply['until'])}.")
    if {"day", "month"} & set(reply["by"]):
        notice(f"Days and months are in {filters['time_zone'] or 'UTC'}.")
    rows = [
        [*("(idle)" if name == "user" and not value else value for name, value in row["group"].items()), *_amounts(row)]
        for row in reply["rows"]
    ]
    rows.append(["TOTAL", *[""] * (len(reply["by"]) - 1), *_amounts(reply["total"])])
    amounts = ["GPU-HOURS", "IDLE-GPU-HOURS", "CPU-HOURS", "IDLE-CPU-HOURS", "COST", "IDLE-COST"]
    print_table([*(name.upper() if ":" not in name else name for name in reply["by"]), *amounts], rows)


@usage.command()
@click.argument("dollars", required=False)
@click.option("-p", "--pool", help="Set the price of this pool's workers.")
@click.option("--worker", help="With --pool, set the price of only this worker.")
@click.option("--infra", help="Set the price of all workers on this infra.")
@click.option("--per-gpu", is_flag=True, help="The price is for each GPU, not for each worker.")
@output_option
def price(dollars: str | None, as_json: bool, **target: object) -> None:
    """Set or list the hourly prices of your own machines.

    A new price applies from now on, and `none` removes a price. Without DOLLARS, the prices are listed.
    """
    if dollars is not None:
        hourly = number_or_none(dollars.strip().removeprefix("$"), "DOLLARS")
        reply = connect().request("POST", "/prices", {"hourly": hourly, **target})
        report(reply, as_json, f"From now on, {reply['applies_to']} has {_rate(reply)}.")
    elif any(target.values()):
        raise click.UsageError("Give the price too, as in `skyweb usage price 2.50 --pool default`.")
    else:
        reply = connect().request("GET", "/prices")
        rows = (
            {"for": one["applies_to"], "price": _rate(one), "since": formatting.local_time(one["since"])}
            for one in reply["prices"]
        )
        print_list(reply, as_json, rows, "No prices yet. Set one with `skyweb usage price 2.50 --pool default`.")


def _rate(price: Reply) -> str:
    unit = "GPU" if price["per_gpu"] else "worker"
    return "no price of its own" if price["hourly"] is None else f"${price['hourly']:g} per {unit}-hour"


def _amounts(row: Reply) -> list[str]:
    hours = [f"{row[idle + name]:,.2f}" for name in ("gpu_hours", "cpu_hours") for idle in ("", "idle_")]
    return [*hours, formatting.dollars(row["cost"]), formatting.dollars(row["idle_cost"])]
