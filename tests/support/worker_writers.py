"""Fails a test in which one writer updates a field of Worker that belongs to another.

The owners are read from the comments that group the fields in the model, so the model is their only list.
"""

import inspect
import re
import sys
from contextlib import contextmanager
from functools import cache

from django.db import connection

from pools.models import Worker

# The outermost of these modules on the stack decides who is writing. Code outside all of them is an action.
ENTRY_POINTS = {
    "jobs.scheduler.": "the scheduler",
    "jobs.agents.": "the socket",
    "pools.provisioning.provisioner": "the provisioner",
    "jobs.restore.": "a restore",
    "skyweb.ops.backup.restore": "a restore",
    "pools.provisioning.foreign": "a restore",
}
# The first shifts every stored time. The second saves a whole row from a receipt, which counts as creating it.
UNCHECKED = {"jobs.agents.clock", "pools.workers.receipts"}
# Fields that a writer may update though it does not own them. The docstring of Worker gives the reasons.
EXCEPTIONS = {
    "actions": {"unhealthy", "set_aside_until", "launch_failures", "machine_state", "gone_at", "emptied"}
    | {"blame", "blamed_at", "broken"},
    "the scheduler": {"removal_requested_at", "drained_at", "drain_reason", "evict"},
    "the provisioner": {"removal_requested_at"},
    "the socket": {"inherited", "unreported"},
    "a restore": {
        "connected",
        "state",
        "machine_state",
        "gone_at",
        "last_seen",
        "revision",
        "ends_reported",
        "version",
    },
}
UPDATE = re.compile(
    r'\s*UPDATE "?pools_worker"? SET (.*?) (?:WHERE|FROM \(VALUES) |\s*UPDATE "?pools_worker"? SET (.*)', re.S
)


@cache
def owners():
    """Maps each field's name to its writer, or to None if nobody may change it."""
    found, writer = {}, None
    for line in inspect.getsource(Worker).splitlines():
        if heading := re.fullmatch(r"    # Written by (.*)\.", line):
            writer = heading[1]
        elif field := re.match(r"    (\w+) = models\.", line):
            found[field[1]] = writer
    return found


def current_writer():
    """Returns who is writing, or None for a test's own update, a migration, or an unchecked module."""
    frame, modules = sys._getframe(), []
    while frame:
        modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    product = [name for name in modules if name.startswith(("jobs.", "pools.", "users.", "skyweb.ops."))]
    if not product or UNCHECKED.intersection(product) or ".migrations." in product[-1]:
        return None
    entered = (writer for name in reversed(product) for start, writer in ENTRY_POINTS.items() if name.startswith(start))
    return next(entered, "actions")


@contextmanager
def watching():
    """Checks the updates that this thread makes, and fails on leaving: the scheduler would swallow an earlier error."""
    violations = set()

    def check(execute, statement, parameters, many, context):
        if (update := UPDATE.match(statement)) and (writer := current_writer()):
            for column in re.findall(r'(?:^|, )"?(\w+)"? = ', update[1] or update[2]):
                name = Worker._meta.get_field(column).name
                if owners()[name] != writer and name not in EXCEPTIONS[writer]:
                    violations.add(f"{writer} wrote Worker.{name}, which belongs to {owners()[name] or 'nobody'}")
        return execute(statement, parameters, many, context)

    with connection.execute_wrapper(check):
        yield
    assert not violations, sorted(violations)
