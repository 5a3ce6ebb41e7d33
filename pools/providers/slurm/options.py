"""The options of a `slurm` infra, and the validation of the sbatch options that admins and task files set."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from pools.providers.clusters import ClusterOptions
from pools.providers.slurm.connection import LoginNode
from pools.providers.ssh import options as ssh_options
from skyweb.base.errors import Refused

Word = Annotated[str, Field(pattern=r"^[\w.-]*$")]
# The sbatch options that any task file may set.
ALWAYS_ALLOWED = ["time", "constraint", "comment", "exclude"]
# The sbatch options that nobody may set: skyweb sets them itself, or they would break the worker.
RESERVED = {
    *("job-name", "chdir", "output", "error", "input", "wrap", "export", "export-file", "dependency", "requeue"),
    *("array", "nodes", "ntasks", "partition", "cpus-per-task", "mem", "gres", "gpus", "clusters", "wait", "uid"),
    "test-only",
}


class SlurmOptions(ClusterOptions):
    host: str = Field("", description="The login node, as [USER@]HOST[:PORT]. Default: submit on the server's machine.")
    identity_file: str = Field("", description="A private key on the server's machine.")
    ssh_config: str = Field("", description="A file on the server's machine to use instead of ~/.ssh/config.")
    python: str = Field(
        "", pattern=r"^(/[\w./+-]+)?$", description="The path of Python 3.10 or later, the same on all nodes."
    )
    folder: str = Field(
        "~/.skyweb-workers/slurm", pattern=r"^~?/[^:%\\]+$", description="A folder that all nodes share."
    )
    environment: dict[str, str] = Field(
        {}, description="Variables for Slurm's commands and the workers, such as {SLURM_CONF: ...}."
    )
    partition: list[Word] = Field([], description="A partition to use. List the preferred one first. Default: any.")
    account: Word = Field("", description="The account that is charged.")
    time: str = Field("", description="Each worker's time limit, as sbatch takes it. Default: the partition's default.")
    drain: float | None = Field(
        None, gt=0, description="A worker takes no new job this many seconds before its time limit."
    )
    sbatch_options: dict[str, str | int | bool] = Field(
        {}, description="sbatch options for every worker, such as {qos: normal}."
    )
    allow_sbatch_option: list[Word] = Field(
        [], description="Another sbatch option that task files may set, such as account."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            sbatch_arguments(self.sbatch_options | dict.fromkeys(self.allow_sbatch_option), "sbatch_options")
            self.login_node()
        except Refused as error:
            raise ValueError(str(error).replace("hosts.0.", "").removesuffix(".")) from None
        return self

    def login_node(self) -> LoginNode:
        given = {"identity_file": self.identity_file or None, "ssh_config": self.ssh_config or None}
        if not self.host and any(given.values()):
            raise Refused("host: name the login node that identity_file and ssh_config are for.")
        options = ssh_options.SshOptions.model_validate(
            ssh_options.clean({"hosts": [self.host or "localhost"], **given})
        )
        [host] = options.by_label().values()
        return LoginNode(host, options.ssh_config, python=self.python, local=not self.host)


def sbatch_arguments(given: object, field: str) -> dict[str, str]:
    """Validates a mapping of sbatch options, and returns each option's command-line argument by its name."""
    if not isinstance(given, dict):
        raise Refused(f"{field}: must be a mapping, such as {{time: '4:00:00'}}.")
    options = {}
    for key, value in given.items():
        name = str(key).strip().removeprefix("--").replace("_", "-")
        if name in RESERVED:
            raise Refused(
                f"{field}: remove {name}, which is reserved. Ask for CPUs, memory and GPUs under `resources`."
            )
        if not re.fullmatch("[a-z][a-z-]+", name) or isinstance(value, dict | list):
            raise Refused(f"{field}: {name[:60]!r} must be one of sbatch's long options, with one value.")
        if name == "time" and type(value) in (int, float):
            raise Refused(f"{field}.time: put it in quotes. YAML reads a bare 4:00:00 as 14400, which means minutes.")
        if name in ALWAYS_ALLOWED and value is True:
            raise Refused(f"{field}.{name}: give it a value, in quotes.")
        if not str(value).isprintable() or len(str(value)) > 1000:
            raise Refused(f"{field}.{name}: must be one line of at most 1,000 characters.")
        if value is not False and value not in (None, ""):
            options[name] = f"--{name}" if value is True else f"--{name}={value}"
    return options
