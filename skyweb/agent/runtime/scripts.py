"""Reads the files that a job's script names, to tell before it starts which tools and packages it may use."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.runtime.home import WORKDIR, Home
from skyweb.snapshots import tree

MAX_FILES, MAX_BYTES = 50, 1 << 20
_WORD = re.compile(r"[\w./~@+-]+")
_WORKDIR = re.compile(rf"^(?:~|HOME)/{WORKDIR}/")
_SHELL_FILE = re.compile(r"(?:.*/)?(?:[^.]+|.*\.(?:sh|bash|mk))")


def with_named_files(home: Home, script: str) -> dict[str, str]:
    """Returns the script, under the key "", and the text of each file of the workdir that it names, by its path.

    Files that those name count too, but for Python's. Call it once the job's files are in place, and before it starts.
    """
    texts = {"": script}
    if not (home.assignment.mounts or home.assignment.git):
        return texts
    waiting, tried = [("", script)], set[str]()
    while waiting and len(texts) <= MAX_FILES:
        for path in _paths_in(*waiting.pop()):
            if path not in tried and (text := _read(home, path)) is not None:
                texts[path] = text
                if not path.endswith(".py"):
                    waiting.append((os.path.dirname(path), text))
            tried.add(path)
    return texts


def is_shell(path: str) -> bool:
    """Whether a key of `with_named_files` may stand for shell commands."""
    return not path or bool(_SHELL_FILE.fullmatch(path))


def commands(home: Home) -> str:
    """Returns the lines of `setup`, of `run` and of the shell scripts that they name, without comment lines.

    They are read once, so the first call must come when the job's files are in place.
    """
    if home.commands is None:
        texts = with_named_files(home, f"{home.assignment.setup}\n{home.assignment.run}")
        home.commands = without_comments("\n".join(text for path, text in texts.items() if is_shell(path)))
    return home.commands


def without_comments(script: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*", "", script)


def _paths_in(folder: str, script: str) -> Iterator[str]:
    """Yields each word as a path from the workdir, from the folder of the script, and from each that it enters."""
    script = without_comments(script)
    folders = dict.fromkeys(["", folder, *(_WORKDIR.sub("", to) for to in re.findall(r"\bcd +([\w./~@+-]+)", script))])
    for word in dict.fromkeys(_WORD.findall(script)):
        name = "Makefile" if word == "make" else _WORKDIR.sub("", word).lstrip("/")  # As in $(dirname $0)/name.
        for start in list(folders)[:MAX_FILES]:
            if not (path := os.path.normpath(os.path.join(start, name))).startswith(("..", "/")):
                yield path


def _read(home: Home, path: str) -> str | None:
    """Follows no link, since this runs outside the sandbox."""
    *parents, name = path.split("/")
    for top in filter(None, (home.workdir, home.workdir_layer)):
        if os.path.isfile(f"{top}/{path}"):
            with (
                contextlib.suppress(OSError),
                tree.opened_folder(Path(top).parent, [Path(top).name, *parents]) as folder,
                tree.opened(name, os.O_RDONLY, folder) as file,
            ):
                found = os.fstat(file)
                if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_BYTES:
                    return os.fsdecode(os.read(file, MAX_BYTES))
    return None
