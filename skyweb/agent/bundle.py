"""Packs the agent as a zipapp, so that a worker needs Python 3.10 and nothing else."""

import functools
import hashlib
import importlib.metadata
import io
import zipfile
from pathlib import Path

import websockets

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
    """The same sources give the same bytes on any machine, which is why nothing is compressed."""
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
    ours, theirs = Path(__file__).parents[1], Path(websockets.__file__).parent
    own_files = [ours / "__init__.py", ours / "protocol.py", ours / "archive.py", *ours.glob("agent/**/*.py")]
    their_files = [*theirs.glob("*.py"), *theirs.glob("asyncio/*.py"), *theirs.glob("extensions/*.py")]
    licence = next(file for file in importlib.metadata.files("websockets") or [] if file.name == "LICENSE")
    return {
        "__main__.py": _MAIN,
        "websockets/LICENSE": licence.read_binary(),
        **{f"skyweb/{path.relative_to(ours)}": path.read_bytes() for path in own_files},
        **{f"websockets/{path.relative_to(theirs)}": path.read_bytes() for path in their_files},
    }
