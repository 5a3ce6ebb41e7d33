"""`skyweb jobs launch --dry-run`: shows where a job would run, and at what price."""

from collections.abc import Iterator
from typing import Any

from skyweb.cli.formatting import hourly
from skyweb.cli.output import Reply, notice, print_json, print_table
from skyweb.client import Client, TaskFile
from skyweb.client.submission import check_locally, request_body
from skyweb.spec import Overrides


def dry_run(client: Client, task: TaskFile, overrides: Overrides, placement: dict[str, Any], as_json: bool) -> None:
    body = request_body(task, overrides, check_locally(task, overrides, as_pool=False), ())
    reply = client.request("POST", "/jobs/dry-run", body | {key: value for key, value in placement.items() if value})
    if as_json:
        print_json(reply)
        return
    rows = (row for each in reply["tasks"] for row in _rows(each))
    print_table(["TASK", "WHERE", "INSTANCE TYPE", "RESOURCES", "PRICE", "PRICED ON"], rows)
    notice("Nothing was launched." + f" That is for each of {reply['num_jobs']} jobs." * (reply["num_jobs"] > 1))


def _rows(task: Reply) -> Iterator[list[object]]:
    if task["pool"]:
        yield [task["task"], f"pool {task['pool']}", None, task["asks_for"], None, None]
    for index, one in enumerate(task["machines"]):
        nodes, price = task["num_nodes"], one["hourly_cost"]
        where, kind = f"{one['infra']} {one['place']}", f"{one['instance_type']} {'spot' * one['spot']}"
        size = f"{nodes} x {one['size']}" if nodes > 1 else one["size"]
        yield [
            "or else" if index else task["task"],
            where,
            kind,
            size,
            hourly(price and price * nodes),
            one["priced_on"],
        ]
