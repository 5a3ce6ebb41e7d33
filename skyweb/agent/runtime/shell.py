"""The command and the variables with which a job's script starts."""

import re

from skyweb.agent.runtime.home import VIRTUALENV, Home, process_marker
from skyweb.agent.sandbox import devices
from skyweb.protocol import GPU_VARIABLES

_ENTER = 'cd "$1" || exit 126;'  # A shell's code for a command that cannot be run.
_SHELL = f'{_ENTER} if [ -f ~/.bashrc ]; then shopt -s expand_aliases; . ~/.bashrc; cd "$1"; fi; shift; . "$0"'
# Starts a script whose $HOME is the job user's real home. A personal .bashrc usually returns early unless the shell is
# interactive. But an interactive shell ignores SIGTERM, so it is replaced with a plain one after reading .bashrc.
_INTERACTIVE_SHELL = (
    f'exec 2>&1; {_ENTER} [ -f ~/.bashrc ] && . ~/.bashrc; cd "$1";'
    ' export -f $(compgen -A function) >/dev/null 2>&1; exec "$BASH" "$0"'
)
# The only variables that a container inherits from the worker. Others may name files that the container lacks.
_CONTAINER_VARIABLES = re.compile(
    r"(?i)\w+_proxy|TZ|PYTHONUNBUFFERED|CUDA_DEVICE_ORDER|(NCCL|GLOO|HF)_\w+|(PIP|UV)_\w*INDEX\w*"
)


def is_interactive(home: Home) -> bool:
    """Whether the scripts start through `_INTERACTIVE_SHELL`."""
    return home.kind == "user" and not home.in_container


def command(home: Home, stage: str) -> list[str]:
    if stage in home.steps:
        return [home.settings.bash, *home.steps[stage]]
    shell = ["--norc", "--noediting", "-ic", _INTERACTIVE_SHELL] if is_interactive(home) else ["-c", _SHELL]
    return [home.settings.bash, *shell, home.inside(f"{home.folder}/{stage}.sh"), home.inside(home.workdir)]


def environment(home: Home, stage: str) -> dict[str, str]:
    settings, assignment = home.settings, home.assignment
    own_home, folder = home.path, home.inside(home.folder)
    venv = f"{settings.jobs}/home/{VIRTUALENV}" if home.kind == "user" else f"{own_home}/{VIRTUALENV}"
    if home.in_container:
        inherited = {
            name: value for name, value in settings.environment.items() if _CONTAINER_VARIABLES.fullmatch(name)
        }
        inherited["USER"] = settings.user.name if settings.user.separate else "root"
    else:
        path = f"{venv}/bin:{own_home}/.local/bin:{settings.environment['PATH']}:{settings.tools}/bin"
        inherited = {**settings.environment, "PATH": path, "SKYWEB_VENV": venv}
    if not home.has_mounts:
        inherited["TMPDIR"] = home.inside(f"{settings.jobs}/{home.layout.tmp}")
    elif home.kind == "private":  # uv would warn that it cannot link from the cache, which is another mount.
        inherited.setdefault("UV_LINK_MODE", "copy")
    variables = {
        **inherited,
        "HOME": own_home,
        **home.variables,
        **assignment.env,
        **(assignment.run_env if stage == "run" else assignment.setup_env | home.setup_variables),
        **assignment.secrets,
        "SKYWEB_OUTPUT": f"{folder}/output",
        "SKYWEB_PROCESS_MARKER": process_marker(settings.jobs, assignment.id),
    }
    for name in GPU_VARIABLES:
        variables.pop(name, None)
    variables["CUDA_VISIBLE_DEVICES"] = devices.visible(settings, assignment, home.in_container)
    if home.hosts.exist:
        variables["SKYWEB_HOSTS_FILE"] = f"{folder}/hosts"
    if assignment.api_access:
        variables["SKYWEB_URL"], variables["SKYPILOT_API_SERVER_ENDPOINT"] = settings.url, f"{settings.url}/sky"
    return variables
