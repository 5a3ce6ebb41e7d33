"""Reads folders that other processes are changing. `Path.glob` raises if a folder disappears while it is reading."""

import glob
import os
from contextlib import suppress
from pathlib import Path


def matching(folder, pattern):
    names = glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
    return [Path(folder, name) for name in names]


def files_under(folder):
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def contents_under(folder):
    return _contents(files_under(folder))


def command_lines():
    return _contents(matching("/proc", "[0-9]*/cmdline"))


def _contents(files):
    found = {}
    for file in files:
        with suppress(OSError):
            if file.is_file():
                found[file] = file.read_bytes()
    return found
