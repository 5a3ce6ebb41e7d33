"""What each child of `skyweb up` runs."""

import http.client
import socket
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from django.conf import settings

from skyweb.up.children import Child

PYTHON = (sys.executable, "-P", "-m")


def web_server(listener: int) -> Child:
    return Child("web server", [*PYTHON, "skyweb.up.web", str(listener)], descriptor=listener)


def scheduler() -> Child:
    return Child("scheduler", [*PYTHON, "skyweb.manage", "scheduler"])


def agent(url: str, join_token: str, flags: list[str]) -> Child:
    command = [*PYTHON, "skyweb.agent", f"--url={url}", f"--dir={settings.HOME / 'worker'}", "--allow-http", *flags]
    return Child("agent", command, {"SKYWEB_JOIN_TOKEN": join_token}, final_codes=(2, 3))


def launch(file: str, afterword: str) -> Child:
    this_server = {"SKYWEB_URL": "", "SKYWEB_TOKEN": ""}  # So that client.json counts.
    return Child("launch", [*PYTHON, "skyweb", "jobs", "launch", "-y", file], this_server, afterword=afterword)


def address_flag(host: str) -> list[str]:
    """The agent would report loopback, which is of no use to a gang's nodes on other machines."""
    if host != "0.0.0.0":
        return []
    address = name = socket.gethostname()
    with suppress(OSError):
        address = socket.gethostbyname(name)
    return [f"--address={name if address.startswith('127.') else address}"]


def answers(url: str) -> bool:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=1)
    try:
        connection.request("GET", "/api/v1/health", headers={"Host": "localhost"})
        return b'"alive"' in connection.getresponse().read()  # The scheduler too.
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
