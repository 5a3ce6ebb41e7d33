"""Imports that cost less time and memory."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Libraries load these if they find them, for what is not used here: TLS in Twisted, WAMP, and Django's test client.
UNUSED = ("OpenSSL", "cbor2", "msgpack", "ujson", "jinja2")


@contextmanager
def lean_imports() -> Iterator[None]:
    """What is loaded lasts, so no collection need look at it. That also keeps its pages shared across a fork."""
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
