"""Finds the server's URL and the token, and saves them in `$SKYWEB_HOME/client.json`."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from skyweb.client.errors import ClientError


def home() -> Path:
    return Path(os.environ.get("SKYWEB_HOME") or "~/.skyweb").expanduser().absolute()


def save_login(url: str, token: str) -> None:
    import tempfile

    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=".client-", dir=home())  # Created with mode 600.
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump({"url": url, "token": token}, file)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(home() / "client.json")
    finally:
        Path(temporary).unlink(missing_ok=True)


def find_login(url: str | None, token: str | None) -> tuple[str, str]:
    """Returns the URL and token from the arguments, else the environment, else client.json. The token may be ""."""
    url = (url or os.environ.get("SKYWEB_URL", "")).strip()
    token = (token or os.environ.get("SKYWEB_TOKEN", "")).strip()
    if not (url and token) and (saved := saved_login()):
        url = url or saved[0]
        # Use the saved token only for the server that it was saved for, so that it never leaks to another.
        if not token and _normalize_url(url) == _normalize_url(saved[0]):
            token = saved[1]
    if not url:
        raise ClientError("No server is known. Start one with `skyweb up`, or set SKYWEB_URL and SKYWEB_TOKEN.")
    if not (token.isascii() and token.isprintable()):
        raise ClientError("The token contains invalid characters. Copy it again.")
    return _normalize_url(url), token


def approval_code(digest: str) -> str:
    """The code that both the terminal and the browser show during `skyweb login --browser`."""
    return f"{digest[:4]}-{digest[4:8]}".upper()


def saved_login() -> tuple[str, str] | None:
    path = home() / "client.json"
    try:
        saved = json.loads(path.read_bytes())
        return saved["url"].strip(), saved["token"].strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ClientError(f'{path} must hold {{"url": "...", "token": "..."}}. Fix it or delete it.') from None


def _normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and " " not in url
        has_extras = parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain and not has_extras:
            return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise ClientError("The server's URL (SKYWEB_URL, or client.json) must look like https://HOST[:PORT][/PREFIX].")
