"""Compares and combines two snapshots by the logs among their files."""

import stat
from collections.abc import Iterator

from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import SnapshotError
from skyweb.snapshots.manifest import Entry
from skyweb.snapshots.store import Store

MAX_COMPARED_PAGES = 256  # Snapshots that differ in more pages are taken to differ in more than logs.


def is_only_change(store: Store, before: str, after: str) -> bool:
    """Returns whether `after` has all the files of `before`, and only logs are new or have changed."""
    try:
        old_pages, new_pages = (set(manifest.read_root(store, digest)) for digest in (before, after))
        if len(old_pages ^ new_pages) > 2 * MAX_COMPARED_PAGES:
            return False
        old = {(row.name, row.first_chunk): row for row in _rows(store, old_pages - new_pages)}
        for row in _rows(store, new_pages - old_pages):
            earlier = old.pop((row.name, row.first_chunk), None)
            if not (row.is_log or (earlier and (earlier.mode, earlier.content) == (row.mode, row.content))):
                return False
    except SnapshotError:
        return False
    return not old


def with_newer(store: Store, start: str, newest: str) -> str:
    """Stores the files of `start` with the logs of `newest`. Returns that snapshot's digest, or "" if it is `start`.

    A log in a folder that `start` lacks is left out, since the folder may be a checkpoint that was not finished.
    """
    try:
        pages = set(manifest.read_root(store, newest)) - set(manifest.read_root(store, start))
        if not any(map(_is_log, _rows(store, pages))):
            return ""
        entries, logs = {one.name: one for one in manifest.read(store, start)}, manifest.read(store, newest)
    except SnapshotError:
        return ""
    folders = {"", *(name for name, entry in entries.items() if stat.S_ISDIR(entry.mode))}
    newer = {
        log.name: log
        for log in filter(_is_log, logs)
        if log.name not in folders and log.name.rpartition("/")[0] in folders
        if log.name not in entries or entries[log.name].content != log.content
    }
    if not newer or len(entries := entries | newer) > manifest.MAX_ENTRIES:
        return ""
    digest = manifest.write(entries.values(), store.add)
    store.sync()
    return digest


def _is_log(entry: Entry) -> bool:
    return stat.S_ISREG(entry.mode) and manifest.has_log_name(entry.name)


def _rows(store: Store, pages: set[str]) -> Iterator[Entry]:
    return (row for page in pages for row in manifest.read_page(store.read(page)))
