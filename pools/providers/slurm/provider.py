"""A batch job for each worker, submitted on the server's machine or, over SSH, on a login node."""

import math
import os
import re
import shlex
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self

from django.conf import settings
from pydantic import Field, model_validator

from pools.providers.base import Fault, Finding, Machine, NoPlace, Offer, Order, Provider, ProviderError, Stock
from pools.providers.clusters import RESTART_LOOP, ClusterOptions, agent_flags, counted, last_line, room_for, with_gpu
from pools.providers.slurm import login as slurm_login
from pools.providers.ssh import options as ssh_options
from pools.providers.ssh.connection import Connection, Reply
from pools.providers.ssh.provider import packed_agent
from skyweb import protocol
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.spec.values import Resources, TaskSpec

Word = Annotated[str, Field(pattern=r"^[\w.-]*$")]
HARMLESS = ["time", "constraint", "comment", "exclude"]
# Workers depend on these, or they come from `resources`.
RESERVED = {
    *("job-name", "chdir", "output", "error", "input", "wrap", "export", "export-file", "dependency", "requeue"),
    *("array", "nodes", "ntasks", "partition", "cpus-per-task", "mem", "gres", "gpus", "clusters", "wait", "uid"),
    "test-only",
}
LONGEST_DRAIN = 1800
# No user's text is in it. Slurm says which GPUs are ours only once the job runs.
SCRIPT = f"""#!/bin/sh
case $CUDA_VISIBLE_DEVICES in "" | *[!0-9,]*) ;; *)
  case $* in *--gpus=) ;; *) set -- "$@" "--gpu-indexes=$CUDA_VISIBLE_DEVICES" ;; esac
esac
{RESTART_LOOP}"""
_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,()]+):|\(null\):)?([0-9]+)")
# Of sbatch's complaints: a user's, account's or group's limit on jobs, or maintenance; and a request that is wrong.
_NOT_NOW = re.compile("(Max|Grp)SubmitJob|Required (partition|node) not available|not available now")
_NEVER = re.compile("(?i)invalid (?!auth)|unrecognized|not available|satisfied|violates")
_PASSED_ON = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF")


class SlurmOptions(ClusterOptions):
    host: str = Field("", description="The login node, as [USER@]HOST[:PORT]. Default: submit on the server's machine.")
    identity_file: str = Field("", description="A private key on the server's machine.")
    ssh_config: str = Field("", description="On the server's machine, in place of ~/.ssh/config.")
    python: str = Field("", pattern=r"^(/[\w./+-]+)?$", description="Python 3.10 or later, at one path on all nodes.")
    folder: str = Field("~/.skyweb-workers/slurm", pattern=r"^~?/[^:%\\]+$", description="Shared by all nodes.")
    environment: dict[str, str] = Field({}, description="For Slurm's commands and the workers, as {SLURM_CONF: ...}.")
    partition: list[Word] = Field([], description="One that may be used, the preferred first. Default: any.")
    account: Word = Field("", description="The account that is charged.")
    time: str = Field("", description="Each worker's time limit, as sbatch takes it. Default: the partition's default.")
    drain: float | None = Field(None, gt=0, description="Seconds before that limit from which a worker takes no job.")
    sbatch_options: dict[str, str | int | bool] = Field({}, description="For every worker, as {qos: normal}.")
    allow_sbatch_option: list[Word] = Field([], description="A further option that task files may set: account.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            _checked_options(self.sbatch_options | dict.fromkeys(self.allow_sbatch_option), "sbatch_options")
            self.login()
        except Refused as error:
            raise ValueError(str(error).replace("hosts.0.", "").removesuffix(".")) from None
        return self

    def login(self) -> "LoginNode":
        given = {"identity_file": self.identity_file or None, "ssh_config": self.ssh_config or None}
        if not self.host and any(given.values()):
            raise Refused("host: name the login node that identity_file and ssh_config are for.")
        options = ssh_options.SshOptions.model_validate(
            ssh_options.clean({"hosts": [self.host or "localhost"], **given})
        )
        [host] = options.by_label().values()
        return LoginNode(host, options.ssh_config, python=self.python, local=not self.host)


@dataclass(frozen=True, kw_only=True)
class LoginNode(Connection):
    python: str
    local: bool
    program: ClassVar[ModuleType] = slurm_login

    def _python(self) -> list[str]:
        if self.local:  # A batch job inherits its submitter's variables, and the server's hold its secrets.
            kept = [f"{name}={os.environ[name]}" for name in _PASSED_ON if name in os.environ]
            return ["env", "-i", *kept, self.python or os.path.realpath(sys.executable), "-I", "-"]
        return [*self._ssh("-S", "none"), shlex.join([self.python, "-I", "-"])] if self.python else super()._python()


class SlurmProvider(Provider):
    declared, elastic = SlurmOptions, True
    watch_every: ClassVar[float] = 30
    honours = frozenset({"config.slurm"})

    @property
    def as_server(self) -> bool:
        return not self._chosen.host

    def offers(self, resources: Resources, task: TaskSpec) -> list[Offer]:
        self._options_of(task)
        allowed, pinned = self._chosen.partition, resources.infra
        known = allowed or list(dict.fromkeys(one.place for one in self.stock or []))
        if pinned and known and pinned not in known:
            raise Refused(f"resources.infra: {self.infra} has no partition {pinned!r}. Use {listed(known, 30)}.")
        places = [(name, "") for name in ([pinned] if pinned else allowed or [""])]
        if wanted := resources.accelerator:
            every = counted(self.stock, self.infra)
            stock = [one for name in ([pinned] if pinned else known) for one in every if one.place == name]
            where = f"Partition {pinned} of {self.infra}" if pinned else self.infra
            places = [(one.place, one.gpu) for one in with_gpu(wanted, stock, where)]
        abilities = ("git", "mounts", "rclone", "fuse")
        offers = [Offer(room_for(resources, gpu, abilities), name) for name, gpu in places]
        for offer in offers:
            offer.room.admins_only = self.as_server and os.geteuid() != 0
        return offers

    def create(self, order: Order, join_token: str) -> None:
        assert order.offer
        room, options = order.offer.room, self._options_of(order.task, order.offer.place)
        options.append(f"--cpus-per-task={math.ceil(room.cpus)}")
        if order.resources.memory:  # Else the cluster's default holds: some count no memory, and refuse any.
            options.append(f"--mem={math.ceil(room.memory * 1024)}M")
        if room.gpus:
            kind = "" if room.gpus[0].name == self._chosen.gpu_name else f"{room.gpus[0].name}:"
            options.append(f"--gres=gpu:{kind}{len(room.gpus)}")
        request = {"script": SCRIPT, "flags": agent_flags(self.server_url(), order.offer), "bundle": packed_agent()}
        if complaint := self._ask("submit", str, name=order.name, options=options, token=join_token, **request):
            said = re.findall(r"^sbatch: (?:error: )?(.*)", complaint, re.MULTILINE)
            reason = "; ".join(said)[:500] or last_line(complaint)
            if _NOT_NOW.search(complaint):
                self.remove(order)
                raise NoPlace(f"Waiting for {self.infra}, which takes no more jobs now: {reason}")
            hopeless = _NEVER.search(complaint) and len(self.offers(order.resources, order.task)) == 1
            raise ProviderError(f"Slurm refused the job: {reason}", complaint, Fault.FATAL if hopeless else "")

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        found = self._ask("list", dict[str, tuple[str, str, str, str, str]], prefix=prefix)
        return {name: self._machine(*found[name]) for name in found if re.fullmatch(f"{prefix}[0-9a-f-]*", name)}

    def remove(self, order: Order) -> None:
        self._ask("remove", type(None), name=order.name)

    def take_stock(self) -> list[Stock]:
        """A row for each partition and kind of GPU, the default partition first."""
        nodes: defaultdict[tuple[str, str], list[tuple[Any, ...]]] = defaultdict(list)
        rows = sorted(self._ask("nodes", list[list[str]]), key=lambda row: not row[0].endswith("*"))
        for partition, state, cpus, memory, used_memory, gres, used_gres, *_ in rows:
            _, idle, _, total = map(int, cpus.split("/"))
            usable = not re.match(r"down|drain|fail|maint|reserved|inval|unknown|future|.*\*", state)
            size, used = int(memory) / 1024, _count_gpus(used_gres)
            for index, (kind, count) in enumerate((_count_gpus(gres) or {"": 0}).items()):
                # A node with two kinds of GPU has its CPUs and memory counted with the first.
                shared = (
                    (total, idle * usable, size, (size - int(used_memory) / 1024) * usable) if not index else (0,) * 4
                )
                key = (partition.removesuffix("*"), kind or (self._chosen.gpu_name if count else ""))
                nodes[key].append((*shared, count, (count - used.get(kind, 0)) * usable))
        sums = {key: [round(sum(column), 3) for column in zip(*each, strict=True)] for key, each in nodes.items()}
        return [
            Stock(place, cpus, free_cpus, memory, free_memory, gpu, gpus, free_gpus, len(nodes[place, gpu]))
            for (place, gpu), (cpus, free_cpus, memory, free_memory, gpus, free_gpus) in sums.items()
        ]

    def check(self) -> list[Finding]:
        options = self._options_of(TaskSpec(""), "".join(self._chosen.partition[:1]))
        try:
            url = self.server_url() + protocol.AGENT_BUNDLE
            found = self._ask("check", list[tuple[str, bool, str]], options=options, url=url)
        except ProviderError as error:
            return [Finding("slurm", False, str(error))]
        return [Finding(subject, ok, " ".join(detail.split())) for subject, ok, detail in found]

    @cached_property
    def _chosen(self) -> SlurmOptions:
        return SlurmOptions.model_construct(**self.options)

    def _ask(self, do: str, shape: type[Reply], **fields: object) -> Reply:
        try:
            login = self._chosen.login()
        except Refused as error:  # Its key file has gone.
            raise ProviderError(str(error)) from None
        return login.ask(do, shape, folder=self._chosen.folder, environment=self._chosen.environment, **fields)

    def _options_of(self, task: TaskSpec, partition: str = "") -> list[str]:
        """The admin's, with the task file's over them where that is allowed."""
        chosen, field, config = self._chosen, "config.slurm.sbatch_options", task.provider_config.get("slurm", {})
        if unknown := config.keys() - {"sbatch_options"}:
            raise Refused(f"config.slurm: remove {listed(unknown)}; it takes only sbatch_options.")
        admins = _checked_options({"account": chosen.account, "time": chosen.time} | chosen.sbatch_options, field)
        given = _checked_options(config.get("sbatch_options") or {}, field)
        allowed = [*HARMLESS, *chosen.allow_sbatch_option]
        if forbidden := [name for name in given if name not in allowed and given[name] != admins.get(name)]:
            raise Refused(
                f"{field}: {self.infra} allows only {listed(allowed, 30)}. Remove {listed(forbidden)}, or ask an"
                " admin to add it to --allow-sbatch-option."
            )
        return [*(admins | given).values(), "--nodes=1", "--ntasks=1", *[f"--partition={partition}"] * bool(partition)]

    def _machine(self, state: str, reason: str, limit: str, end: str, output: str) -> Machine:
        if state == "PENDING" and reason in ("PartitionTimeLimit", "PartitionConfig", "BadConstraints"):
            return Machine(False, why=f"Slurm would never start its job: {reason}.", fault=Fault.FATAL)
        if state in ("PENDING", "CONFIGURING"):
            why = "Its job waits in Slurm's queue" + ("." if reason == "None" else f": {reason}.")
            return Machine(True, why=why, queued=state == "PENDING")
        if state == "COMPLETING":  # Its final state follows, and says why.
            return Machine(True)
        if state in ("", "SUSPENDED", *slurm_login.ENDED):
            if state == "OUT_OF_MEMORY":
                why = "Its Slurm job ran out of memory. Ask for more with `resources.memory`."
                return Machine(False, output, why, Fault.OUT_OF_MEMORY)
            last = f": {last_line(output)}" if output and state in ("", "FAILED", "COMPLETED") else "."
            taken = Fault.PREEMPTED if state in ("PREEMPTED", "SUSPENDED", "TIMEOUT") else ""
            return Machine(False, output, f"Its Slurm job is {state or 'gone'}{last}", taken)
        if not (lifetime := _seconds(limit)) or not end.isdigit():
            return Machine(True)
        stopping = min(settings.STOP_GRACE + 10, lifetime / 4)
        draining = max(stopping, min(self._chosen.drain or min(lifetime / 4, LONGEST_DRAIN), lifetime * 0.9))
        drain_at, evict_at = (datetime.fromtimestamp(int(end) - early, UTC) for early in (draining, stopping))
        soon = int(end) - draining - time.time() < 2 * self.watch_every
        why = f"Its Slurm job is near its time limit of {limit}." if soon else ""
        return Machine(True, why=why, drain_at=drain_at, evict_at=evict_at)


def _checked_options(given: object, field: str) -> dict[str, str]:
    """Each option's name, and the one argument that it becomes."""
    if not isinstance(given, dict):
        raise Refused(f"{field}: must be a mapping, such as {{time: '4:00:00'}}.")
    options = {}
    for key, value in given.items():
        name = str(key).strip().removeprefix("--").replace("_", "-")
        if name in RESERVED:
            raise Refused(f"{field}: remove {name}, which skyweb sets itself, from `resources` where that says it.")
        if not re.fullmatch("[a-z][a-z-]+", name) or isinstance(value, dict | list):
            raise Refused(f"{field}: {name[:60]!r} must be one of sbatch's long options, with one value.")
        if name == "time" and type(value) in (int, float):
            raise Refused(f"{field}.time: put it in quotes. YAML reads a bare 4:00:00 as 14400, which means minutes.")
        if name in HARMLESS and value is True:
            raise Refused(f"{field}.{name}: give it a value, in quotes.")
        if not str(value).isprintable() or len(str(value)) > 1000:
            raise Refused(f"{field}.{name}: must be one line of at most 1,000 characters.")
        if value is not False and value not in (None, ""):
            options[name] = f"--{name}" if value is True else f"--{name}={value}"
    return options


def _count_gpus(gres: str) -> dict[str, int]:
    """From `gpu:a100:2(IDX:0,3),shard:8`."""
    return {kind: int(count) for kind, count in _GPUS.findall(gres)}


def _seconds(text: str) -> int:
    """From squeue's `[[DAYS-]HOURS:]MINUTES:SECONDS`. 0 for a word, such as UNLIMITED."""
    parts = reversed(re.findall("[0-9]+", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
