"""Packs the agent as a zipapp, so that a worker needs Python 3.10 and nothing else."""

import functools
import hashlib
import importlib.metadata
import io
import zipfile
from pathlib import Path

import websockets

_MODULES = (
    *("agent/**/*.py", "snapshots/*.py", "agent/runtime/tools/files/**/*"),
    *("__init__.py", "addresses.py", "backoff.py", "durations.py", "protocol.py", "sizes.py"),
)
_MAIN = b"""\
import sys

if sys.version_info < (3, 10):
    sys.stderr.write("The skyweb agent needs Python 3.10 or later, and this is %s.\\n" % sys.version.split()[0])
    sys.exit(3)

from skyweb.agent import main

sys.exit(main())
"""


@functools.cache
def build() -> bytes:
    """Returns the bundle. It is uncompressed, so that the same sources give the same digest on every machine."""
    packed = io.BytesIO()
    packed.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(packed, "w") as bundle:
        for name, content in sorted(_contents().items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            bundle.writestr(entry, content)
    return packed.getvalue()


@functools.cache
def digest() -> str:
    return hashlib.sha256(build()).hexdigest()


def _contents() -> dict[str, bytes]:
    skyweb_folder, websockets_folder = Path(__file__).parents[1], Path(websockets.__file__).parent
    skyweb_files = [path for pattern in _MODULES for path in skyweb_folder.glob(pattern)]
    skyweb_files = [path for path in skyweb_files if path.is_file() and path.suffix != ".pyc"]
    websockets_files = [
        *websockets_folder.glob("*.py"),
        *websockets_folder.glob("asyncio/*.py"),
        *websockets_folder.glob("extensions/*.py"),
    ]
    licence = next(file for file in importlib.metadata.files("websockets") or [] if file.name == "LICENSE")
    return {
        "__main__.py": _MAIN,
        "websockets/LICENSE": licence.read_binary(),
        **{f"skyweb/{path.relative_to(skyweb_folder)}": path.read_bytes() for path in skyweb_files},
        **{f"websockets/{path.relative_to(websockets_folder)}": path.read_bytes() for path in websockets_files},
    }
