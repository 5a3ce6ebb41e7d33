"""Decides when two jobs have an identical `setup`."""

import os
import re
from collections.abc import Iterator, Mapping

from skyweb.agent.runtime import saved_folders, scripts
from skyweb.agent.runtime.environments import declarations
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.pool import surveys

INSTALLER = re.compile(r"\b(?:pip[\d.]*|uv|conda|venv|virtualenv|poetry)\b")
# skyweb's own variables: those that differ in every job and choose no package, and the rest, such as a rank.
_OF_ONE_JOB = re.compile(
    r"SKY(?:PILOT|WEB)_(?:\w+_IDS?|\w+_IPS|ADDRESSES_\w+|CLUSTER_INFO|\w*TOKEN)|(?:PET_)?MASTER_PORT|PET_RDZV_ENDPOINT"
)
_OF_JOB = re.compile(r"SKY(?:PILOT|WEB)_\w+")
# Variables that installers and compilers read, whether or not a script names them.
_OF_BUILDS = re.compile(r"(?:PIP|UV|CONDA|CMAKE|CUDA|TORCH|PYTHON|POETRY).*|.*(?:PATH|FLAGS)|CC|CXX")
_DECLARING_OPTION = re.compile(r"""\s(?:-[rcf]|--requirements?|--constraints?|--file)[ =]+["']?([\w./~${}@+-]+)""")


def key_for(home: Home, texts: Mapping[str, str], image: str, version: str) -> str:
    """`texts` are from `scripts.with_named_files`, and `version` identifies the code that saves and restores."""
    settings, assignment = home.settings, home.assignment
    texts = _without_own_work(texts)
    return saved_folders.key_for(
        "environments",
        assignment.owner,
        version,
        sorted(texts.items()),
        sorted(_variables(home, texts).items()),
        sorted((name, declarations.digest_of(path)) for name, path in _declarations(home)),
        (image, settings.image, assignment.run_options, home.has_mounts, settings.user.uid),
        sorted(settings.environment.items()),  # Its PATH has a hash of the job's Python.
        "home" in home.layers and surveys.made_at(settings),
        bool(assignment.gpus),  # conda and uv choose builds by the GPUs that they find.
    )


def named_declarations(texts: Mapping[str, str]) -> list[str]:
    """Returns the paths that follow options such as `pip install -r`."""
    lines = (line for text in texts.values() for line in text.replace("\\\n", " ").splitlines())
    return sorted({path for line in lines if INSTALLER.search(line) for path in _DECLARING_OPTION.findall(line)})


def names(home: Home, texts: Mapping[str, str]) -> list[str]:
    """Returns the words of all that the key covers. A package that is named there cannot go without changing it."""
    texts = _without_own_work(texts)
    lists = (declarations.text_of(path) for _, path in _declarations(home) if not path.endswith(".whl"))
    values = (value for name, value in _variables(home, texts).items() if name not in home.assignment.secrets)
    return sorted(set().union(*map(declarations.names_in, (*texts.values(), *lists, *values))))


def _without_own_work(texts: Mapping[str, str]) -> dict[str, str]:
    """A Python script that `setup` runs is usually the user's own work, and is edited between launches."""
    return {path: text for path, text in texts.items() if not path.endswith(".py") or INSTALLER.search(text)}


def _variables(home: Home, texts: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that only `run` uses, so that the members of a sweep share their environments."""
    assignment = home.assignment
    of_setup = set(re.findall(r"\w+", " ".join(texts.values())))
    of_installs = set(re.findall(r"\w+", " ".join(_install_inputs(texts))))
    of_run = set(re.findall(r"\w+", " ".join(scripts.with_named_files(home, assignment.run).values())))

    def matters(name: str) -> bool:
        if _OF_JOB.fullmatch(name):
            return name in of_installs
        return name in of_setup or name not in of_run or bool(_OF_BUILDS.fullmatch(name))

    variables = assignment.env | assignment.setup_env | assignment.secrets
    return {name: value for name, value in variables.items() if matters(name) and not _OF_ONE_JOB.fullmatch(name)}


def _install_inputs(texts: Mapping[str, str]) -> Iterator[str]:
    """Yields the lines that could decide what is installed: all but those that only print."""
    for text in texts.values():
        yield from (line for line in text.splitlines() if not re.fullmatch(r"\s*(#.*|echo [^;&|>]*)", line))


def _declarations(home: Home) -> Iterator[tuple[str, str]]:
    """Yields a name and a path for each. No process of the job runs yet, so none can become a link meanwhile."""
    tops = {"home": home.private_home, "workdir": home.workdir_layer, "mounts": f"{home.data}/mounts"}
    for name, top in tops.items():
        for path in declarations.under(top, with_archives=True) if top else ():
            if os.path.isfile(path) and not os.path.islink(path):
                yield name + path[len(top) :], path
