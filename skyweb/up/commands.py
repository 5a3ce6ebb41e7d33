"""The command of each child of `skyweb up`.

A running `skyweb up` restarts its children with these commands, even after an upgrade has replaced the code. So the
modules that they name must not move.
"""

import http.client
import socket
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from skyweb.base import restore_state
from skyweb.up.children import Child

PYTHON = (sys.executable, "-P", "-m")


def web_server(listener: int) -> Child:
    return Child("web server", [*PYTHON, "skyweb.up.web", str(listener)], descriptor=listener)


def scheduler() -> Child:
    return Child("scheduler", [*PYTHON, "skyweb.manage", "scheduler"])


def agent(url: str, join_token: str, flags: list[str]) -> Child:
    folder = restore_state.local_worker_folder()
    command = [*PYTHON, "skyweb.agent", f"--url={url}", f"--dir={folder}", "--allow-http", *flags]
    return Child("agent", command, {"SKYWEB_JOIN_TOKEN": join_token}, final_codes=(2, 3))


def launch(file: str, exit_message: str) -> Child:
    this_server = {"SKYWEB_URL": "", "SKYWEB_TOKEN": ""}  # Blank, so that the CLI uses the login saved in client.json.
    return Child("launch", [*PYTHON, "skyweb", "jobs", "launch", "-y", file], this_server, exit_message=exit_message)


def address_flag(host: str) -> list[str]:
    """Returns an --address flag for the agent if the server listens on all interfaces.

    Without it, the agent would report a loopback address, which a job's nodes on other machines cannot reach.
    """
    if host != "0.0.0.0":
        return []
    address = name = socket.gethostname()
    with suppress(OSError):
        address = socket.gethostbyname(name)
    return [f"--address={name if address.startswith('127.') else address}"]


def is_healthy(url: str) -> bool:
    """Returns whether the web server answers, and reports that the scheduler is alive."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=1)
    try:
        connection.request("GET", "/api/v1/health", headers={"Host": "localhost"})
        return b'"alive"' in connection.getresponse().read()
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
