"""The program of a pod's init container. It downloads the agent, and copies Python for job images that lack it.

This file is passed to `python3 -c`, so it may import only the standard library of Python 3.10. The arguments are the
bundle's URL, the worker folder and, optionally, the folder to copy Python to.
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

DOWNLOAD_TRIES = 5
# Starts the copied Python with its own dynamic loader and libraries, so that it runs in any Linux image. It sets
# neither LD_LIBRARY_PATH nor PYTHONHOME, because jobs would inherit them.
_LAUNCHER = """#!/bin/sh
[ -e "${{SSL_CERT_FILE:-{default_certificates}}}" ] || export SSL_CERT_FILE={home}/certificates.pem
exec {home}/shared/{loader} --library-path {home}/shared --argv0 {home}/bin/python3 {home}/bin/real "$@"
"""


def download_agent(url: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for tries_left in reversed(range(DOWNLOAD_TRIES)):
        try:
            with urllib.request.urlopen(url, timeout=5) as reply:
                (folder / "agent.pyz").write_bytes(reply.read())
            return
        except OSError as error:
            if not tries_left:
                sys.exit(f"A pod cannot reach the server at {url}: {error}")
            time.sleep(1)


def copy_python(home: Path) -> None:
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
    (home / "bin/python3").write_text(
        _LAUNCHER.format(home=home, loader=loader, default_certificates=trusted.openssl_cafile)
    )
    (home / "bin/python3").chmod(0o755)


if __name__ == "__main__":
    download_agent(sys.argv[1], Path(sys.argv[2]))
    for home in sys.argv[3:]:
        copy_python(Path(home))
