"""Gives a container the machine's time zone."""

import contextlib
import os
import shlex
from pathlib import Path

_ZONES, _LOCAL = "/usr/share/zoneinfo", "/etc/localtime"


def command(setting: str) -> str:
    """Returns the shell command that sets TZ in a container. `setting` is the TZ that jobs inherit, if any.

    Many images have no zone files, so there TZ gets the POSIX rule that is on the last line of the zone's file.
    """
    file, rule = os.path.join(_ZONES, setting.removeprefix(":") or _LOCAL), setting
    name = (file if file.startswith(_ZONES) else os.path.realpath(file)).partition("zoneinfo/")[2]
    with contextlib.suppress(OSError):
        if (data := Path(file).read_bytes()).startswith(b"TZif"):
            rule = data.split(b"\n")[-2].decode(errors="replace")
    if not setting and rule in ("", "UTC0"):
        return ""
    choice = f"TZ={shlex.quote(name)}; [ -f {_ZONES}/$TZ ] || TZ={shlex.quote(rule)}; export TZ"
    return choice if setting else f'[ "$TZ" ] || {{ {choice}; }}'  # An image's own TZ outranks /etc/localtime.
