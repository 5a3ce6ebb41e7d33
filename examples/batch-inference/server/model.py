"""The client of serve.py, for the jobs and the health script."""

import json
import socket


def embed(texts: list[str], timeout: float = 120) -> list[list[float]]:
    """Returns a vector of length 1 for each text. Exits if the worker's server does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(timeout)
            server.connect("model.sock")
            server.sendall(json.dumps(texts).encode() + b"\n")
            return json.loads(server.makefile().readline())
    except OSError as error:
        raise SystemExit(f"The model server does not answer: {error}") from None
    except ValueError:
        raise SystemExit("The model server hung up in the middle of a request.") from None
