"""Installs a program that SkyPilot's machines have, such as wget, when a script calls one that its system lacks."""

import re
import shutil
from collections.abc import Iterator

from skyweb.agent.runtime.home import Home

_PACKAGES = {name: name for name in ("curl", "gcc", "git", "make", "patch", "rsync", "wget")} | {
    "lsb_release": "lsb-release",
    "lspci": "pciutils",
    "nc": "netcat-openbsd",
    "pip": "python3-pip",
    "pip3": "python3-pip",
}
_CALL = re.compile(rf"(?m)(?:^|[;&|(`]|\b(?:then|do|else) )\s*({'|'.join(_PACKAGES)}) ")
_PIP_MODULE = re.compile(r"\bpython3? -m pip\b")
_CASES = " ".join(f"{name}) package={package};;" for name, package in _PACKAGES.items())
# Bash calls this for a command that it cannot find. So `command -v` still says that the program is missing.
_HANDLER = f"""command_not_found_handle() {{
    [ "$1" = python ] && type -P python3 >/dev/null && shift && exec python3 "$@"
    local package=; case $1 in {_CASES} esac
    if [ "$package" ] && type -P apt-get >/dev/null; then
        echo "[skyweb: installing $package, which this system lacks]" >&2
        flock "${{TMPDIR:-/tmp}}" sudo apt-get install -qqy --no-install-recommends $package </dev/null >/dev/null
        type -P "$1" >/dev/null && exec "$@"
    fi
    echo "${{BASH_SOURCE[1]:-$0}}: line ${{BASH_LINENO[0]}}: $1: command not found" >&2; return 127
}}; export -f command_not_found_handle"""

# Debian's Python comes without pip. A call of `pip` has the handler install it.
_ENSURE_PIP = '[ "$(type -P python3)" != /usr/bin/python3 ] || python3 -c "import pip" 2>/dev/null || pip -V >/dev/null'


def start_commands(home: Home, commands: str) -> Iterator[str]:
    settings = home.settings
    if home.in_container:
        if "python" in commands or may_lack(home, commands):
            yield _HANDLER
        if _PIP_MODULE.search(commands):
            yield _ENSURE_PIP
        # Debian's and Ubuntu's pip refuse to change the system's Python, which here goes with the container.
        yield "export PIP_BREAK_SYSTEM_PACKAGES=${PIP_BREAK_SYSTEM_PACKAGES-1}"
    elif (settings.sandbox.system_layer or settings.image) and may_lack(home, commands):
        yield _HANDLER


def may_lack(home: Home, commands: str) -> bool:
    """Whether the commands call one that the job may lack. What an image has is not known beforehand."""
    called, path = set(_CALL.findall(commands)), home.settings.environment["PATH"]
    if not home.in_container:
        called = {name for name in called - {"pip", "pip3"} if not shutil.which(name, path=path)}
    return bool(called or (home.in_container and _PIP_MODULE.search(commands)))
