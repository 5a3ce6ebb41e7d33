"""Runs login.py where Slurm's commands are: on a login node over SSH, or on the server's own machine."""

import os
import shlex
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

from pools.providers.slurm import login
from pools.providers.ssh.connection import Connection

_INHERITED_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF")


@dataclass(frozen=True, kw_only=True)
class LoginNode(Connection):
    python: str
    local: bool  # True to run on the server's machine, without SSH.
    program: ClassVar[ModuleType] = login

    def _python_command(self) -> list[str]:
        # A batch job inherits its submitter's environment, so pass only a few variables: the server's hold secrets.
        if self.local:
            variables = [f"{name}={os.environ[name]}" for name in _INHERITED_VARIABLES if name in os.environ]
            return ["env", "-i", *variables, self.python or os.path.realpath(sys.executable), "-I", "-"]
        return (
            [*self._ssh_command("-S", "none"), shlex.join([self.python, "-I", "-"])]
            if self.python
            else super()._python_command()
        )
