"""A snapshot's entry as users see it in the listing of an output, whether the server or the client makes that."""

import re
import stat
from datetime import datetime, timezone
from typing import Any

from skyweb.snapshots.manifest import Entry


def file_row(entry: Entry) -> dict[str, Any]:
    """Returns the fields of the REST API's `FileOut`, as they are in JSON."""
    modified_at = datetime.fromtimestamp(min(max(entry.mtime_ns / 10**9, 0), 1 << 33), timezone.utc)
    precision = "milliseconds" if modified_at.microsecond >= 1000 else "seconds"
    return {
        "path": shown_name(entry.name),
        "size": entry.size,
        "modified_at": modified_at.isoformat(timespec=precision).replace("+00:00", "Z"),
        "sha256": entry.sha256 if stat.S_ISREG(entry.mode) else None,
        "link": shown_name(entry.link) or None,
    }


def shown_name(name: str) -> str:
    """Writes each byte of a name that is not UTF-8 as `\\xNN`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def stored_name(shown: str) -> str:
    """Undoes `shown_name`."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda found: chr(0xDC00 + int(found[1], 16)), shown)
