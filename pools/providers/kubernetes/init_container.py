"""A pod's init container: fetches the agent, and lends it this image's Python, since the job's image may have none.

It is sent as text, and needs nothing but the standard library of Python 3.10. Arguments: the agent's URL, its folder,
and where to put Python, if the job's image is another.
"""

import os
import re
import shutil
import ssl
import subprocess
import sys
import sysconfig
import time
import urllib.request
from pathlib import Path

TRIES = 5
# With its own loader and libraries it runs on any Linux, and leaves no variable behind that would mislead a job.
_LAUNCHER = """#!/bin/sh
[ -e "${{SSL_CERT_FILE:-{usual}}}" ] || export SSL_CERT_FILE={home}/certificates.pem
exec {home}/shared/{loader} --library-path {home}/shared --argv0 {home}/bin/python3 {home}/bin/real "$@"
"""


def fetch(url: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for left in reversed(range(TRIES)):
        try:
            with urllib.request.urlopen(url, timeout=5) as reply:
                (folder / "agent.pyz").write_bytes(reply.read())
            return
        except OSError as error:
            if not left:
                sys.exit(f"A pod cannot reach the server at {url}: {error}")
            time.sleep(1)


def lend_python(home: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns("test", "site-packages", "config-*", "idlelib", "sitecustomize.*", "EXTERNALLY-*")
    shutil.copytree(library, home / library.parent.name / library.name, ignore=unused, dirs_exist_ok=True)
    programs = [sys.executable, *map(str, library.glob("lib-dynload/*.so"))]
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    shared = {Path(path).name: path for path in re.findall(r"(/\S+) \(0x", needed)}
    for folder in ("bin", "shared"):
        (home / folder).mkdir(exist_ok=True)
    for name, path in shared.items():
        shutil.copy(path, home / "shared" / name)
    shutil.copy(sys.executable, home / "bin/real")
    trusted = ssl.get_default_verify_paths()
    (home / "certificates.pem").write_bytes(Path(trusted.cafile or os.devnull).read_bytes())
    loader = next(name for name in shared if name.startswith("ld-"))
    (home / "bin/python3").write_text(_LAUNCHER.format(home=home, loader=loader, usual=trusted.openssl_cafile))
    (home / "bin/python3").chmod(0o755)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
    for home in sys.argv[3:]:
        lend_python(Path(home))
