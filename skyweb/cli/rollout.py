"""Shows a pool's rollout, and waits for it: `--wait` of `skyweb pool apply` and `rollback`."""

import sys
import time
from collections.abc import Callable

import click

from skyweb.cli import exit_codes
from skyweb.cli.options import DURATION
from skyweb.cli.output import notice, print_json
from skyweb.client import Client, Pool
from skyweb.client.replies import Rollout

SHOW_SETUP_EVERY = 30  # Seconds without progress, after which `--wait` shows the last lines of `setup`.


def wait_options(command: Callable[..., None]) -> Callable[..., None]:
    wait = click.option(
        "--wait", is_flag=True, help="Wait until all workers are ready on the version. Exit with 100 if one fails."
    )
    timeout = click.option("--timeout", type=DURATION, help="With --wait, give up after this long, and exit with 101.")
    return wait(timeout(command))


def check_wait_options(wait: bool, timeout: float | None) -> None:
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait.")


def wait_and_exit(client: Client, changed: Pool, timeout: float | None, as_json: bool) -> None:
    """Shows the progress of the rollout that `changed` began, and exits with the code for its result."""
    name = changed["name"]
    try:
        pool = client.wait_for_pool(name, version=changed["version"], timeout=timeout, on_progress=_Progress().show)
    except KeyboardInterrupt:
        notice(f"\nNo longer waiting. The update goes on; `skyweb pool status {name}` shows it.")
        sys.exit(exit_codes.UNFINISHED)
    if as_json:
        print_json({**changed, **pool})
    assert pool["rollout"]
    if (status := pool["rollout"]["status"]) == "DONE":
        return
    notice("\n".join(describe(pool)[1:]))
    notice(_what_follows(pool) if status == "FAILED" else f"Timed out. {_what_follows(pool)}")
    sys.exit(exit_codes.FAILED if status == "FAILED" else exit_codes.UNFINISHED)


def describe(pool: Pool) -> list[str]:
    """Returns a line of progress, and then lines on what holds it up."""
    rollout = pool["rollout"]
    assert rollout
    old = f", and {rollout['old']} still on another version" if rollout["old"] else ""
    progress = f"Pool {pool['name']}: {rollout['ready']} of {rollout['total']} ready on version {pool['version']}{old}."
    return [progress, *filter(None, [rollout["detail"]]), *_setup_lines(rollout)]


def _what_follows(pool: Pool) -> str:
    rollout, name = pool["rollout"], pool["name"]
    assert rollout
    has_fallback = pool["serving_version"] not in (None, pool["version"])
    if rollout["status"] == "FAILED" and has_fallback and not pool["infra"]:
        return (
            f"Its workers go back to version {pool['serving_version']}. Apply the file again to retry,"
            f" or run `skyweb pool rollback {name}` to give up on version {pool['version']}."
        )
    way_back = f"; `skyweb pool rollback {name}` goes back" if rollout["old"] or has_fallback else ""
    return f"The pool keeps trying{way_back}."


def _setup_lines(rollout: Rollout) -> list[str]:
    if not (setup := rollout["setup"]) or not setup["last_lines"]:
        return []
    return [f"The last lines of `setup` on {setup['worker']}:", *(f"  | {line}" for line in setup["last_lines"])]


class _Progress:
    """Prints each change in the counts and, while they stand still, what holds them up."""

    def __init__(self) -> None:
        self._progress, self._obstacle, self._shown_at = "", list[str](), time.monotonic()

    def show(self, pool: Pool) -> None:
        progress, *obstacle = describe(pool)
        if progress != self._progress:
            notice(progress)
            self._progress, self._shown_at = progress, time.monotonic()
        elif obstacle and obstacle != self._obstacle and time.monotonic() - self._shown_at >= SHOW_SETUP_EVERY:
            notice("\n".join(obstacle))
            self._obstacle, self._shown_at = obstacle, time.monotonic()
