"""Reduces the time and memory that importing the server takes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Libraries import these if they are installed, for features that skyweb does not use: Twisted's TLS, WAMP, and Django's
# test client.
UNUSED = ("OpenSSL", "cbor2", "msgpack", "ujson", "jinja2")


@contextmanager
def lean_imports() -> Iterator[None]:
    """Makes importing the UNUSED modules fail in the block, and exempts all objects so far from garbage collection.

    Imported objects are never garbage, and a collection would write to their memory pages, which forked children could
    then no longer share.
    """
    hidden = [name for name in UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
