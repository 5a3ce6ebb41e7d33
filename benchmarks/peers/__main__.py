"""skyweb beside xargs, HyperQueue, Slurm and SkyPilot, as one table: `python -m benchmarks peers`.

Set SKYWEB_TEST_POSTGRES to a server's URL to measure on PostgreSQL too. `benchmarks/install-peers` installs the peers,
which need root to run. Each workload goes to one system after another, and each system is started anew for it.
"""

import argparse
import os
import platform
import re
import signal
import sys
import traceback
from pathlib import Path

from benchmarks.peers import others, ours, workloads
from benchmarks.peers.base import TooLarge
from benchmarks.peers.workloads import WORKLOADS, Row

OURS = {"sqlite": ours.Skyweb, "postgres": ours.SkywebOnPostgres}
OTHERS = {"xargs": others.Xargs, "hyperqueue": others.HyperQueue, "slurm": others.Slurm, "skypilot": others.SkyPilot}
SYSTEMS = OURS | OTHERS

Table = dict[Row, dict[str, float]]


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that SIGTERM also stops the running system.
    notes = [
        f"{name} is skipped: it needs {', '.join(lacks)}." for name in options.on if (lacks := SYSTEMS[name].lacks())
    ]
    names = [name for name in SYSTEMS if name in options.on and not SYSTEMS[name].lacks()]
    table: Table = {}
    loads, failed = [os.getloadavg()[0]], False
    for work in options.only:
        workload, suited = WORKLOADS[work]
        for name in (name for name in names if name in OURS or name in suited):
            try:
                for row, value in workload(SYSTEMS[name], options.size, options.rounds):
                    table.setdefault(row, {})[name] = value
                    print(f"{name}: {row.label}: {row.show(value)}", file=sys.stderr)
            except TooLarge as error:
                notes.append(f"{name} is skipped for `{work}`: {error}.")
            except Exception:  # The other figures are still worth having.
                traceback.print_exc()
                notes.append(f"{name} failed at `{work}`.")
                failed = True
            loads.append(os.getloadavg()[0])
    print(markdown(table, names))
    print(f"\n{hardware()}. Load {loads[0]:.1f} before, and at most {max(loads):.1f} after a workload.")
    print(f"Size {options.size:g}, rounds {options.rounds}.", *notes, sep="\n")
    raise SystemExit(failed)


def parse_options() -> argparse.Namespace:
    method = "\n".join(module.__doc__ for module in (workloads, ours, others))
    parser = argparse.ArgumentParser(description=__doc__, epilog=method, formatter_class=argparse.RawTextHelpFormatter)
    for flag, choices in (("--on", SYSTEMS), ("--only", WORKLOADS)):
        about = f"any of: {' '.join(choices)}"
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=about)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--size", type=float, default=1, help="multiplies every number of jobs: 0.01 to 10")
    options = parser.parse_args()
    if options.rounds < 1 or not 0.01 <= options.size <= 10:
        parser.error("--rounds must be at least 1, and --size from 0.01 to 10")
    return options


def markdown(table: Table, names: list[str]) -> str:
    lines = [["Work", *(SYSTEMS[name].title for name in names), "skyweb's ratio"], ["---"] * (len(names) + 2)]
    for row, values in table.items():
        cells = [row.show(values[name]) if name in values else "" for name in names]
        yardstick = table.get(row.beside_row or row, {}).get(row.beside)
        ratios = [f"{values[name] / yardstick:#.3g}x" for name in OURS if name in values and yardstick]
        what = f" {SYSTEMS[row.beside].title}{' submitting' * bool(row.beside_row)}" if ratios else ""
        lines.append([row.label, *cells, ", ".join(ratios) + what])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, {memory:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}"


if __name__ == "__main__":
    main()
