"""A training script's `sitecustomize`. It holds the script at the points that a test names, and changes no file.

A point is named by a file in the folder $STALLS:

    before-STEP         Waits before it makes that step's checkpoint folder, for as long as the file exists.
    within-STEP-RANK    Writes half of a file of that checkpoint, and waits until it is killed. This happens once.
    memory-STEP-RANK    Writes half of that file, and then needs as many more bytes of memory as the file says.
"""

import gc
import io
import os
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

STEP = re.compile(r"/(?:checkpoint|step)-(\d+)")


def once_allowed(real_mkdir):
    def mkdir(path, *arguments, **options):
        while (step := STEP.search(str(path))) and Path(os.environ["STALLS"], f"before-{step[1]}").exists():
            time.sleep(0.05)
        real_mkdir(path, *arguments, **options)

    return mkdir


def within_file(step):
    place = f"{step}-{os.environ['SKYPILOT_NODE_RANK']}"
    if (point := Path(os.environ["STALLS"], f"within-{place}")).exists():
        point.unlink()
        time.sleep(3600)
    if (point := Path(os.environ["STALLS"], f"memory-{place}")).exists():
        needed = b"x" * int(point.read_text())
        del needed


def in_two_halves(real_save):
    def save(what, where, **options):
        real_save(what, buffer := io.BytesIO(), **options)
        data = buffer.getvalue()
        with ExitStack() as stack:
            file = where if hasattr(where, "write") else stack.enter_context(Path(where).open("wb"))
            file.write(data[: len(data) // 2])
            # torch.distributed.checkpoint wraps the files that it writes.
            real = file if hasattr(file, "name") else getattr(file, "raw", file)
            if step := STEP.search(str(getattr(real, "name", ""))):
                real.flush()
                within_file(step[1])
            file.write(data[len(data) // 2 :])

    return save


gc.set_threshold(50_000)  # Most of a short attempt is its imports, and collections slow them down.
if sys.orig_argv[1:2] == ["train.py"]:
    import torch

    torch.save = in_two_halves(torch.save)
    os.mkdir = once_allowed(os.mkdir)
