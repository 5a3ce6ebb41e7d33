"""Runs the benchmarks, one after another: `python -m benchmarks [NAME...]`.

Options go to the named benchmark, as in `python -m benchmarks peers --size 10`. Its `--help` explains its method.
"""

import subprocess
import sys
import time
from itertools import takewhile

NAMES = ("peers", "pages", "fleet", "logs", "transfer", "usage", "takeover", "relaunch", "rollout")


def main() -> None:
    named = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    options = sys.argv[1 + len(named) :]
    if set(named) - set(NAMES) or (options and len(named) != 1):
        raise SystemExit(f"{__doc__}\nThe names are {', '.join(NAMES)}.")
    failed = []
    for name in named or NAMES:
        print(f"\n## {name}\n", flush=True)
        began = time.monotonic()
        # Each benchmark has its own process, since some set Django up.
        # Unlike `subprocess.run`, this does not kill the benchmark on Ctrl-C, so it can clean up.
        if subprocess.Popen([sys.executable, "-m", f"benchmarks.{name}", *options]).wait():
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
