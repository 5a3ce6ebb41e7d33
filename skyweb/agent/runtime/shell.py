"""The command and the variables with which a job's script starts."""

import re
import shlex
from collections.abc import Iterator

from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.environments.plan import VIRTUALENV
from skyweb.agent.runtime.home import Home, process_marker
from skyweb.agent.runtime.login import dotfiles, search_paths, threads
from skyweb.agent.runtime.sudo import basics
from skyweb.agent.sandbox import devices
from skyweb.agent.system.settings import TOOLS
from skyweb.protocol import GPU_VARIABLES

# The commands that prepare the shell are in a variable, since `pkill -f` and `ps | grep` would match an argument.
# 126 is a shell's code for a command that cannot be run.
_START = 'cd "$1" || exit 126; eval "unset SKYWEB_START; $SKYWEB_START";'
_SHELL = f'{_START} shift; . "$0"'
# Starts a script whose .bashrc is a person's own, which usually returns early unless the shell is interactive. But an
# interactive shell ignores SIGTERM, so it is replaced with a plain one after reading .bashrc.
_INTERACTIVE_SHELL = f'exec 2>&1; {_START} export -f $(compgen -A function) >/dev/null 2>&1; exec "$BASH" "$0"'
# The shell raises these, and not the agent, whose `select` takes no descriptor above 1023. A hard limit on open files
# may be 2**30, which stalls programs that close every descriptor, or on macOS be more than the kernel allows.
_RAISE_LIMITS = (
    "{ ulimit -Sn 1048576 || ulimit -Sn hard || ulimit -Sn 10240; ulimit -Sl hard; ulimit -Su hard; } 2>/dev/null"
)
# Reads ~/.bashrc, and then gives the variables in {} their values back, since a task's own outrank it.
_READ_BASHRC = (
    'if [ -f ~/.bashrc ]; then _own=(); for _name in {}; do _own+=("$_name=${{!_name}}"); done;'
    ' shopt -s expand_aliases; . ~/.bashrc; export "${{_own[@]}}"; unset _own _name; cd "$1"; fi'
)
# A task's variables that ~/.bashrc may still change. The ports are usually skyweb's defaults.
_CHANGEABLE = search_paths.NAMES | {"MASTER_PORT", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT", *GPU_VARIABLES}
_PIP_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
# The only variables that a container inherits from the worker. Others may name files that the container lacks.
_CONTAINER_VARIABLES = re.compile(
    r"(?i)\w+_proxy|TERM|PYTHONUNBUFFERED|CUDA_DEVICE_ORDER|(NCCL|GLOO|HF)_\w+|(PIP|UV)_\w*INDEX\w*"
    r"|CONDA_CHANNEL_ALIAS|UV_PYTHON_DOWNLOADS"
)


def is_interactive(home: Home) -> bool:
    """Whether the scripts start through `_INTERACTIVE_SHELL`."""
    is_personal = home.kind == "user" or any(mount.destination == "~/.bashrc" for mount in home.assignment.mounts)
    return is_personal and not home.in_container


def command(home: Home, stage: str) -> list[str]:
    if stage in home.steps:
        return [home.settings.bash, *home.steps[stage]]
    shell = ["--norc", "--noediting", "-ic", _INTERACTIVE_SHELL] if is_interactive(home) else ["-c", _SHELL]
    prefix = home.run_prefix if stage == "run" else []
    return [*prefix, home.settings.bash, *shell, home.inside(f"{home.folder}/{stage}.sh"), home.inside(home.workdir)]


def environment(home: Home, stage: str) -> dict[str, str]:
    settings, assignment = home.settings, home.assignment
    own_home, folder, commands = home.path, home.inside(home.folder), scripts.commands(home)
    venv = f"{settings.jobs}/home/{VIRTUALENV}" if home.kind == "user" else f"{own_home}/{VIRTUALENV}"
    if home.in_container:
        inherited = {
            name: value for name, value in settings.environment.items() if _CONTAINER_VARIABLES.fullmatch(name)
        }
        inherited["USER"] = settings.user.name if settings.user.separate else "root"
    else:
        path = f"{venv}/bin:{own_home}/.local/bin:{settings.environment['PATH']}:{settings.tools}/bin"
        inherited = {**settings.machine_variables, **settings.environment, "PATH": path, "SKYWEB_VENV": venv}
    if not home.has_mounts:
        inherited["TMPDIR"] = home.inside(f"{settings.jobs}/{home.layout.tmp}")
    # uv would warn that it cannot link from the owner's cache, or else let the job change the cache through a link.
    if home.kind != "user" and not assignment.prepares_home:
        inherited.setdefault("UV_LINK_MODE", "copy")
    if thread_counts := threads.variables(settings, assignment, commands):
        for name in threads.OVERRIDING:
            inherited.pop(name, None)
    # These stand for the account's pip.conf, but as variables they would outrank the job's own.
    if "pip config" in commands or "pip.conf" in commands or any("pip" in one.destination for one in assignment.mounts):
        for name in set(_PIP_INDEXES) - settings.agent_environment.keys():
            inherited.pop(name, None)
    variables = {
        **inherited,
        **thread_counts,
        "HOME": own_home,
        **home.variables,
        **{name: value for name, value in assignment.env.items() if name not in search_paths.NAMES},
        **(assignment.run_env if stage == "run" else assignment.setup_env | home.setup_variables),
        **assignment.secrets,
        "SKYWEB_OUTPUT": f"{folder}/output",
        "SKYWEB_PROCESS_MARKER": process_marker(settings.jobs, assignment.id),
        "SKYWEB_START": "\n".join(_start_commands(home, stage, commands)),
    }
    for name in GPU_VARIABLES:
        variables.pop(name, None)
    # SkyPilot leaves it unset in `setup`, and scripts test for that. So does skyweb, where there is no GPU to hide.
    if stage == "run" or assignment.gpus or settings.has_gpus:
        variables["CUDA_VISIBLE_DEVICES"] = devices.visible(settings, assignment, home.in_container)
    if home.hosts.exist:
        variables["SKYWEB_HOSTS_FILE"] = f"{folder}/hosts"
    if assignment.api_access:
        variables["SKYWEB_URL"], variables["SKYPILOT_API_SERVER_ENDPOINT"] = settings.url, f"{settings.url}/sky"
    return variables


def _start_commands(home: Home, stage: str, commands: str) -> Iterator[str]:
    settings, assignment = home.settings, home.assignment
    if not any(option.startswith("--ulimit") for option in assignment.run_options):
        yield _RAISE_LIMITS
    if home.in_container and "TZ" not in assignment.env | assignment.secrets:
        yield settings.container_zone
    if stage == "setup" or not assignment.setup:
        yield from dotfiles.commands(home, commands)
    if "XDG_RUNTIME_DIR" in commands:
        yield '[ "$XDG_RUNTIME_DIR" ] || export XDG_RUNTIME_DIR=${TMPDIR:-/tmp}/run; mkdir -pm 700 "$XDG_RUNTIME_DIR"'
    if "PATH" in assignment.env:
        yield "_first=; [[ ${PATH%%:*} != */root/first ]] || _first=${PATH%%:*}:"  # The folder of sudo and apt-get.
    for name, value in assignment.env.items():
        if name in search_paths.NAMES and name not in assignment.secrets:
            yield search_paths.command(name, value)
    if "PATH" in assignment.env:
        tools = shlex.quote(f"{TOOLS if home.in_container else settings.tools}/bin")
        yield f"[[ :$PATH: == *:{tools}:* ]] || PATH+=:{tools}; PATH=$_first$PATH; unset _first"
    yield from basics.start_commands(home, commands)
    yield home.prelude
    yield 'export SKYWEB_PATH="$PATH"'
    own = (name for name in (*assignment.env, *assignment.secrets) if name not in _CHANGEABLE and name.isidentifier())
    yield _READ_BASHRC.format(" ".join(("SKYWEB_OUTPUT", *own)))
