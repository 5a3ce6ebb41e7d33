"""Turns an output's flat list of files into what one of its folders holds, or into the matches of a search."""

from collections.abc import Iterable
from dataclasses import dataclass

from skyweb.snapshots.listing import shown_name
from skyweb.snapshots.manifest import Entry


@dataclass(slots=True)
class Folder:
    name: str
    path: str
    files: int = 0  # At any depth.
    size: int = 0


def contents(files: Iterable[Entry], folder: str, search: str) -> list[Folder | Entry]:
    """Returns the folders and then the files in `folder`, which is empty or ends with a slash.

    With `search`, returns instead the files at any depth whose path within `folder` contains it, ignoring case.
    """
    folders: dict[str, Folder] = {}
    found, wanted = [], search.casefold()
    for entry in files:
        path = shown_name(entry.name)
        if not path.startswith(folder):
            continue
        name, slash, _ = (within := path[len(folder) :]).partition("/")
        if slash and not search:
            inner = folders.get(name) or folders.setdefault(name, Folder(name, f"{folder}{name}/"))
            inner.files, inner.size = inner.files + 1, inner.size + entry.size
        elif wanted in within.casefold():
            found.append(entry)
    return [*folders.values(), *found]
