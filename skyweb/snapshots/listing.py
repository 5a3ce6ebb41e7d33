"""A snapshot's entry as users see it in the listing of an output, whether the server or the client makes that."""

import stat
from datetime import datetime, timezone
from typing import Any

from skyweb.snapshots.manifest import Entry


def file_row(entry: Entry) -> dict[str, Any]:
    """Returns the fields of the REST API's `FileOut`, as they are in JSON."""
    modified_at = datetime.fromtimestamp(min(max(entry.mtime_ns / 10**9, 0), 1 << 33), timezone.utc)
    precision = "milliseconds" if modified_at.microsecond >= 1000 else "seconds"
    return {
        "path": _shown(entry.name),
        "size": entry.size,
        "modified_at": modified_at.isoformat(timespec=precision).replace("+00:00", "Z"),
        "sha256": entry.sha256 if stat.S_ISREG(entry.mode) else None,
        "link": _shown(entry.link) or None,
    }


def _shown(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
