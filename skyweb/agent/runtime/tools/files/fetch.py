"""Fetches uv or micromamba as pins.txt names it, and prints its folder: fetch.py [--early] TOOL CACHE.

It runs inside a job, whose image may have a Python as old as 3.7.
"""

from __future__ import annotations

import base64
import configparser
import contextlib
import fcntl
import hashlib
import html
import http.client
import io
import os
import platform
import re
import shutil
import ssl
import sys
import tarfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile

# Seconds for each try. A fetch before the job starts is short, since the job may not need it.
TIMEOUTS, EARLY_TIMEOUTS = (30, 30, 30), (5,)
PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", "$PIP_CONFIG_FILE")
_LOGIN = re.compile(r"(?<=://)([^/\s]+)@")


class Failure(Exception):
    pass


def fetch(tool: str, cache: str, timeouts: tuple[int, ...]) -> str:
    name, digest = _pin(tool)
    folder = f"{cache}/{tool}-{digest}"
    os.makedirs(cache, exist_ok=True)
    with open(f"{cache}/{tool}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(f"{folder}/{tool}"):
            url, content = _download(tool, name, timeouts)
            if hashlib.sha256(content).hexdigest() != digest:
                raise Failure(f"{_shown(url)} is not the file that skyweb pins, whose SHA-256 is {digest}")
            _store(_programs(name, content), folder)
    return folder


def _platform() -> str:
    system = {"darwin": "osx"}.get(sys.platform, sys.platform)
    return f"{system}-{platform.machine().replace('x86_64', '64')}"


def _pin(tool: str) -> list[str]:
    with open(os.path.join(os.path.dirname(os.path.abspath(__file__)), "pins.txt")) as pins:
        for fields in map(str.split, pins):
            if fields[:2] == [tool, _platform()]:
                return fields[2:]
    raise Failure(f"skyweb pins none for {_platform()}")


def _download(tool: str, name: str, timeouts: tuple[int, ...]) -> tuple[str, bytes]:
    if tool == "micromamba":
        mirror = os.environ.get("CONDA_CHANNEL_ALIAS") or "https://conda.anaconda.org"
        url = f"{mirror.rstrip('/')}/conda-forge/{_platform()}/{name}"
        return url, _read(url, timeouts)
    errors = []
    for place in _wheel_places():
        try:
            url = _link_to(name, place, timeouts)
            return url, _read(url, timeouts)
        except Failure as error:
            errors.append(str(error))
    raise Failure(errors[0] if errors else "pip's settings allow no index")


def _wheel_places() -> list[str]:
    """Returns the pages and folders in which uv's or pip's settings would look for the wheel, the main index first."""
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or _pip_setting("index-url")
    indexes = [re.sub(r"^[\w-]+=", "", index) or "https://pypi.org/simple", *_pip_setting("extra-index-url").split()]
    if _pip_setting("no-index").lower() in ("1", "true", "yes", "on"):
        indexes = []
    return [*(f"{url.rstrip('/')}/uv/" for url in indexes), *_pip_setting("find-links").split()]


def _pip_setting(name: str) -> str:
    files = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        files.read(os.path.expanduser(os.path.expandvars(path)) for path in PIP_FILES)
    in_files = files.get("install", name, fallback=files.get("global", name, fallback=""))
    return os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or in_files


def _link_to(name: str, place: str, timeouts: tuple[int, ...]) -> str:
    path = urllib.parse.unquote(re.sub(r"^file://", "", place))
    if os.path.isfile(f"{path}/{name}"):
        return f"file://{urllib.parse.quote(os.path.abspath(path))}/{name}"
    page = _read(f"file://{path}/index.html" if path.startswith("/") else place, timeouts).decode(errors="replace")
    for link in re.findall(r"""href=["']([^"'#]+)""", page):
        if urllib.parse.urlsplit(link).path.rpartition("/")[2] == name:
            return urllib.parse.urljoin(f"file://{path}/" if path.startswith("/") else place, html.unescape(link))
    raise Failure(f"{_shown(place)} does not list {name}")


def _read(url: str, timeouts: tuple[int, ...]) -> bytes:
    bundles = (os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    try:
        context = ssl.create_default_context()
        for bundle in filter(None, (_pip_setting("cert"), *bundles)):
            context.load_verify_locations(bundle)
        request = urllib.request.Request(_LOGIN.sub("", url))
        login = _LOGIN.search(url)
        if login:
            pair = urllib.parse.unquote_to_bytes(login.group(1) + ":" * (":" not in login.group(1)))
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
        with urllib.request.urlopen(request, timeout=timeouts[0], context=context) as reply:
            return reply.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_answer = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
        if is_answer or len(timeouts) == 1 or not url.startswith("http"):
            reason = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "reason", error)
            raise Failure(f"{_shown(url)}: {reason}") from None
    time.sleep(0.5)
    return _read(url, timeouts[1:])


def _shown(url: str) -> str:
    return _LOGIN.sub("", url)


def _programs(name: str, content: bytes) -> dict[str, bytes]:
    if name.endswith(".whl"):
        with zipfile.ZipFile(io.BytesIO(content)) as wheel:
            return {os.path.basename(path): wheel.read(path) for path in wheel.namelist() if ".data/scripts/u" in path}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r|bz2") as archive:
        files = (archive.extractfile(member) for member in archive if member.name == "bin/micromamba")
        return {"micromamba": next(filter(None, files)).read()}


def _store(programs: dict[str, bytes], folder: str) -> None:
    """The folder appears whole or not at all, also if the machine goes down."""
    draft = f"{folder}.new"
    for path in (draft, folder):
        shutil.rmtree(path, ignore_errors=True)
    try:
        os.mkdir(draft)
        for name, content in programs.items():
            with open(os.open(f"{draft}/{name}", os.O_WRONLY | os.O_CREAT, 0o555), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        os.rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def main(arguments: list[str]) -> None:
    tool, cache = arguments[-2:]
    try:
        print(fetch(tool, cache, EARLY_TIMEOUTS if "--early" in arguments else TIMEOUTS))
    except (Failure, OSError) as error:
        # A job whose image has no Python reports this.
        with contextlib.suppress(OSError), open(f"{cache}/{tool}.error", "w") as file:
            file.write(str(error))
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
