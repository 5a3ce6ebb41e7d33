"""Runs in a client's own environment. Imports SkyPilot once, and forks for each command that arrives on stdin."""

import gc
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import sky.cli


def next_command():
    """Forks for each command on stdin. Returns only in the child, with the command that the child must run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        order = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        folder = Path(order["folder"])
        if child := os.fork():
            (folder / "pid").write_text(str(child))
            (folder / "draft").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
            (folder / "draft").replace(folder / "code")
            os._exit(0)
        for descriptor, name in enumerate(["in", "out", "err"]):
            os.dup2(os.open(folder / name, os.O_RDWR), descriptor)
        return order
    sys.exit()


for name in ("httpx", "jsonschema", "networkx", "requests", "rich.console", "rich.status", "yaml"):
    importlib.import_module(name)  # SkyPilot imports these lazily, so every forked command would repeat it.
gc.freeze()
order, code = next_command(), 0
sys.stdin = os.fdopen(0, closefd=False)
os.chdir(order["cwd"])
for name, value in order["env"].items():
    os.environ.pop(name) if value is None else os.environ.update({name: value})
sky.server.common.get_server_url.cache_clear()
sky.skypilot_config.reload_config()
sys.argv = ["sky", *order["arguments"]]
try:
    exec(order["code"] or "sky.cli.cli()", {"sky": sky, "json": json})
except SystemExit as ending:
    code = int(ending.code or 0)
except Exception:
    traceback.print_exc(limit=-3)
    code = 1
os._exit(code)  # Skips interpreter shutdown, which is slow. The output is unbuffered, so none is lost.
