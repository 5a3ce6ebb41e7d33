"""Finds the strongest sandbox that this worker can make, by trying each, and says what would allow a stronger one."""

import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
from pathlib import Path

from skyweb.agent.sandbox import known_paths, landlock, namespaces, policy, system_layer
from skyweb.agent.sandbox.layout import HOME, STAGING
from skyweb.agent.sandbox.policy import Access, Policy
from skyweb.agent.sandbox.view import View
from skyweb.agent.system import linux, machine
from skyweb.agent.system.folder import remove
from skyweb.agent.system.settings import JOB_FOLDER, SandboxSupport, WorkerSettings
from skyweb.protocol import Assignment

log = logging.getLogger(__name__)

# Kernel settings that keep an ordinary user from using namespaces: each with its value then, and one that allows them.
_RESTRICTIONS = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
_POD_REMEDY = "Give the container a seccomp and AppArmor profile that allows user namespaces and mounts."
# `volatile` spares a sync of the whole disk when a job ends, but needs Linux 5.10. `redirect_dir` lets a job rename the
# pool's folders, but needs root.
_OVERLAY_OPTIONS_OF_ROOT = ("index=off,redirect_dir=on,volatile", "index=off,redirect_dir=on")
_OVERLAY_OPTIONS = ("index=off,userxattr,volatile",)


def probe(settings: WorkerSettings, strongest: str = "auto") -> SandboxSupport:
    """`strongest` is the agent's `--sandbox`. It forks, so call it before any thread starts."""
    if sys.platform != "linux":
        return SandboxSupport(advice="Only Linux can keep jobs apart.")
    if strongest != "auto":
        advice = f"The agent was started with `--sandbox {strongest}`. Leave that out for the strongest sandbox."
        return _with_landlock(settings, advice) if strongest == "landlock" else SandboxSupport(advice=advice)
    # With mounts of its own, a setup could not add a folder such as /data to the container for the jobs after it.
    if settings.image and (not settings.user.uid or policy.has_sudo(settings)):
        advice = "Jobs can be root in this container, so they get no namespaces. Use an image with another user."
        return _with_landlock(settings, advice)
    if Path(settings.folder).is_relative_to(JOB_FOLDER):
        return _with_landlock(settings, f"Jobs with namespaces have their own {JOB_FOLDER}. Choose another --dir.")

    usual = _usual_policy(settings)

    def try_view(with_pids: bool) -> str:
        return namespaces.error_of(lambda: View(settings, usual, with_pids).set_home(HOME), with_pids)

    if (pids_error := try_view(True)) and (mounts_error := try_view(False)):
        return _with_landlock(settings, f"The agent {mounts_error}. {_POD_REMEDY if settings.image else _remedy()}")
    support = SandboxSupport(mounts=True, pids=not pids_error, overlay_options=_find_overlay_options(settings))
    support.system_layer = _can_layer_system(dataclasses.replace(settings, sandbox=support), usual)
    if pids_error:
        support.landlock = abi if (abi := landlock.version()) >= landlock.RENAMES else 0
        remedy = "Unmask it, as with `procMount: Unmasked`." if settings.image else "Run it outside one."
        support.advice = f"The agent {pids_error}, as in a container that masks parts of /proc. {remedy}"
    elif settings.user.uid == 0:
        support.advice = "Jobs run as root, who can leave a sandbox. Name another user with --job-user."
    return support


def can_mount() -> bool:
    return sys.platform == "linux" and not namespaces.error_of(lambda: None, with_pids=False)


def can_hide_gpus(settings: WorkerSettings) -> bool:
    """Whether the driver passes over the GPUs that the sandbox hides, and numbers the rest from 0.

    It does so for a node that is missing. Landlock leaves the node and denies it, which ROCm takes for an error. NVIDIA
    does not document what its driver does then, so it is tried.
    """
    if settings.sandbox.mounts or not settings.sandbox.landlock:
        return settings.sandbox.mounts
    listed = sorted((gpu.index or 0, gpu.uuid) for gpu in settings.gpu_devices if gpu.uuid)
    if len(listed) < 2:
        return False
    uuid, ruleset, rows = listed[-1][1], landlock.Ruleset(settings.sandbox.landlock), []
    ruleset.enforce({node: Access.HIDDEN for gpu in settings.gpu_devices if gpu.uuid != uuid for node in gpu.nodes})

    def ask() -> int:
        rows.extend(machine.query_gpus("uuid"))
        return 0

    landlock.Domain(ruleset).call(ask, is_last=True)
    return rows == [["0", uuid]]


def describe(support: SandboxSupport) -> str:
    if support.pids:
        return "namespaces"
    if support.mounts:
        return "mount namespace and Landlock" if support.landlock else "mount namespace"
    denied = {"files": landlock.RENAMES, "signals": landlock.SIGNALS, "sockets": landlock.SOCKETS}
    names = [name for name, since in denied.items() if support.landlock >= since]
    return f"Landlock ({', '.join(names)})" if names else "none"


def advice_for(settings: WorkerSettings) -> str:
    """Call it once `settings` names all that is hidden."""
    support = settings.sandbox
    rules = _usual_policy(settings).rules if support.landlock and not support.mounts else {}
    if closed := sorted(
        {*rules}.intersection(known_paths.TEMPORARY).difference(policy.shared_temporary(settings, rules))
    ):
        return (
            f"{support.advice} Jobs cannot use {' or '.join(closed)}, but only $TMPDIR, because a worker's folder, the"
            " agent's code or something else that is kept from jobs is there. Move that to let them in."
        )
    return support.advice


def abilities(settings: WorkerSettings) -> list[str]:
    support = settings.sandbox
    # Through a socket such as systemd's, a job could run a program outside its sandbox.
    hides_files = support.pids or support.landlock >= (landlock.SIGNALS if support.mounts else landlock.SOCKETS)
    if not settings.user.uid or not hides_files:
        return []
    return ["private", "hides-files"] if support.pids else ["hides-files"]


def _usual_policy(settings: WorkerSettings) -> Policy:
    # A disk that is down now must neither weaken the sandbox for good, nor keep the agent from adopting its jobs.
    with contextlib.suppress(OSError):
        return policy.policy_for(settings, Assignment(0))
    return Policy({}, {})


def _with_landlock(settings: WorkerSettings, advice: str) -> SandboxSupport:
    """Returns what a worker without namespaces has. `advice` says why it has none."""
    abi = landlock.version()
    if abi < landlock.RENAMES:
        lack = "Its Landlock is too old to let jobs move files" if abi else "It has no Landlock either"
        return SandboxSupport(advice=f"{advice} {lack}: that needs Linux 5.19, with `landlock` in the `lsm=` option.")
    gaps = {
        "empty the account's files (until Linux 6.2)": landlock.TRUNCATION,
        "signal its processes (until Linux 6.12)": landlock.SIGNALS,
        "use its sockets, such as systemd's and Docker's (until Linux 7.1)": landlock.SOCKETS,
    }
    if (left := [gap for gap, until in gaps.items() if abi < until]) and not settings.user.separate:
        advice += f" Jobs run under the agent's account, and this kernel's Landlock lets them {' and '.join(left)}."
    return SandboxSupport(landlock=abi, advice=advice)


def _find_overlay_options(settings: WorkerSettings) -> str:
    for options in _OVERLAY_OPTIONS if os.geteuid() else _OVERLAY_OPTIONS_OF_ROOT:
        folder = tempfile.mkdtemp(dir=f"{settings.jobs}/{STAGING}")

        def mount(folder: str = folder, options: str = options) -> None:
            os.chdir(folder)
            for name in ("lower", "lower/old", "upper", "work", "merged"):
                os.mkdir(name)
            linux.mount("overlay", "merged", 0, "overlay", f"lowerdir=lower,upperdir=upper,workdir=work,{options}")
            # On some disks the mount succeeds, but is read-only or cannot record that a folder was replaced.
            os.rmdir("merged/old")
            os.mkdir("merged/old")

        error = namespaces.error_of(mount, with_pids=False)
        remove([folder])
        if not error:
            return options
    return ""


def _can_layer_system(settings: WorkerSettings, usual: Policy) -> bool:
    """Jobs that run as root need no layer. No allocation has the id 0."""
    if not (settings.sandbox.overlay_options and settings.user.uid):
        return False
    folder = Path(system_layer.own_folder(settings, Assignment(0)))
    remove([str(folder.parent)])

    def mount() -> None:
        (folder / "skeleton").mkdir(parents=True)
        (folder / "skeleton/kept").write_text("[]")
        layer = system_layer.SystemLayer(settings, Assignment(0), usual)
        layer.tops = layer.tops[:1]  # One folder tells enough, and the agent starts sooner.
        View(settings, usual, False, layer)

    error = namespaces.error_of(mount, with_pids=False)
    remove([str(folder.parent)])
    if error:
        log.warning("Jobs cannot use sudo, since the agent %s.", error)
    return not error


def _remedy() -> str:
    if os.geteuid() == 0:
        return "Run it outside a container, or give the container CAP_SYS_ADMIN."
    for name, restrictive, allowing in _RESTRICTIONS:
        with contextlib.suppress(OSError):
            if Path("/proc/sys", name.replace(".", "/")).read_text().strip() == restrictive:
                profile = " or an AppArmor profile with `userns` for the agent's Python," if "apparmor" in name else ""
                return f"Allow user namespaces with `sysctl {name}={allowing}`,{profile} or run the agent as root."
    return "Allow its account to make user namespaces, or run it as root."
