"""The web server of `skyweb up`, which serves on a listening socket that it inherits."""

import os
import sys
from importlib import import_module

from skyweb.up.imports import lean_imports


def load() -> None:
    with lean_imports():
        # Importing Daphne creates an event loop, so only the web server's process may do it, after it has been forked.
        for name in ("daphne.server", "skyweb.asgi", "skyweb.urls"):
            import_module(name)


def serve(listener: int) -> None:
    load()
    from daphne.server import Server

    from skyweb.asgi import application

    os.set_inheritable(listener, False)
    os.set_blocking(listener, False)
    # Exiting at once on SIGTERM loses nothing, so skip Daphne's slower shutdown.
    Server(application, [f"fd:fileno={listener}"], signal_handlers=False).run()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
