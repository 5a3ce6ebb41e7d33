"""The training job of the chaos run. It notes in the folder $NOTES what it was given, and what it has written.

The first time that it reaches step $HOLD_AT, it holds still in the middle of a file until it is evicted.
"""

import hashlib
import json
import os
import random
import shutil
import time
from pathlib import Path

PARTS, PART_BYTES = 4, 64_000
PAUSE = 1.5  # Seconds between checkpoints, which is longer than the interval between saves.
env = os.environ
notes, layout, rank = Path(env["NOTES"]), env["LAYOUT"], int(env["SKYPILOT_NODE_RANK"])
attempt = f"{env['SKYPILOT_MANAGED_JOB_ID']}-{env['SKYWEB_ATTEMPT']}"


def note(what, step, files):
    with (notes / "record").open("a") as record:
        record.write(json.dumps({"what": what, "attempt": attempt, "rank": rank, "step": step, "files": files}) + "\n")


def digest(data):
    return hashlib.sha256(data).hexdigest()


def barrier(name):
    (notes / f"{attempt}-{name}-{rank}").touch()
    while not all((notes / f"{attempt}-{name}-{other}").exists() for other in range(int(env["SKYPILOT_NUM_NODES"]))):
        time.sleep(0.02)


def hold(step):
    if step == int(env["HOLD_AT"]) and not (notes / "held").exists():
        (notes / "held").touch()
        time.sleep(3600)


def save(step):
    final = Path("." if layout == "in place" else f"checkpoint-{step}")
    place = Path("tmp") if layout == "renamed" else final
    place.mkdir(exist_ok=True)
    names = [f"{kind}-rank{rank}.pt" for kind in ("model", "optimizer")]
    contents = {
        name: (b"%08d\0" % step + random.Random(f"{attempt} {step} {name}").randbytes(PARTS * PART_BYTES))[:-9]
        for name in names
    }
    note("writes", step, {str(final / name): digest(data) for name, data in contents.items()})
    for name, data in contents.items():
        with (place / name).open("wb", buffering=0) as file:
            barrier(f"{step}-{name.partition('-')[0]}")  # No node finishes its share before all have begun theirs.
            for part in range(PARTS):
                rest = data[part * PART_BYTES :][:PART_BYTES]
                while rest:
                    rest = rest[file.write(rest) :]
                time.sleep(0.03)
                if (name, part) == (names[step % 2], 1):
                    hold(step)
    if place != final:
        place.rename(final)
    shutil.rmtree(f"checkpoint-{step - 2}", ignore_errors=True)


os.chdir(env["SKYWEB_OUTPUT"])
shutil.rmtree("tmp", ignore_errors=True)
given = {str(path): path.read_bytes() for path in Path().rglob("*.pt")}
done = max((int(data[:8] or 0) for data in given.values()), default=0)
note("given", done, {name: digest(data) for name, data in given.items()})
for step in range(done + 1, int(env["STEPS"]) + 1):
    save(step)
    time.sleep(PAUSE)
Path(f"result-rank{rank}").write_text(attempt)
own = [path for path in Path().rglob(f"*-rank{rank}*") if path.is_file()]
note("ends with", int(env["STEPS"]), {str(path): digest(path.read_bytes()) for path in own})
