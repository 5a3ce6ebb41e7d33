"""Checks whether a server's URL is a loopback address. The client, the agent and the server share this check.

The agent imports this module, so it keeps to Python 3.10 and the standard library. It is separate from `protocol`,
whose import would slow down the start of every CLI command.
"""

import contextlib
import ipaddress
from urllib.parse import urlsplit


def is_loopback(url: str) -> bool:
    """Returns whether the URL's host is `localhost` or a loopback address. Other host names are not resolved."""
    with contextlib.suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
