"""The Linux system calls for namespaces, mounts and processes, which Python 3.10's `os` lacks."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.system import kernel_tables

READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC, REMOUNT = (1 << bit for bit in (0, 1, 2, 3, 5))
BIND, MOVE, RECURSIVE, UNBINDABLE, PRIVATE, SLAVE = (1 << bit for bit in (12, 13, 14, 17, 18, 19))
_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_DETACH, _NO_FOLLOW = 2, 8
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 36, 37, 38
_PR_SET_NAME = 15
_MOUNT_FLAGS = {"ro": READ_ONLY, "nosuid": NO_SETUID, "nodev": NO_DEVICES, "noexec": NO_EXEC}
libc = ctypes.CDLL(None, use_errno=True)


def unshare(with_pids: bool) -> None:
    """Gives this process mounts and IPC of its own, and with `with_pids` gives its children their own process ids.

    A process that is not root gets the right to do so from a user namespace, in which it keeps its user id.
    """
    uid, gid = os.geteuid(), os.getegid()
    flags = _NEW_MOUNTS | _NEW_IPC | (_NEW_PIDS if with_pids else 0) | (_NEW_USERS if uid else 0)
    check(libc.unshare(flags), "make a namespace")
    if uid:
        _keep_ids(uid, gid)
    mount("none", "/", SLAVE | RECURSIVE)  # What the machine mounts later still arrives, but nothing goes back.


def unshare_network() -> None:
    """Gives this process an empty network, in a user namespace in which it keeps its user id."""
    uid, gid = os.geteuid(), os.getegid()
    check(libc.unshare(_NEW_USERS | _NEW_NETWORK), "make a network namespace")
    _keep_ids(uid, gid)


def join_network(users: int, network: int) -> None:
    """Takes descriptors of the two namespaces that `unshare_network` makes. Root needs only the second."""
    if os.geteuid():
        check(libc.setns(users, _NEW_USERS), "join a user namespace")
    check(libc.setns(network, _NEW_NETWORK), "join the job's network")


def _keep_ids(uid: int, gid: int) -> None:
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "", name: str = "") -> None:
    """`name` stands for `target` in an error."""
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    check(libc.mount(*arguments), f"mount {name or target}")


def unmount(target: str) -> None:
    """Detaches a mount, with all the mounts below it."""
    check(libc.umount2(os.fsencode(target), _DETACH | _NO_FOLLOW), f"unmount {target}")


def mount_points() -> dict[str, int]:
    """Maps each mount point of this process to the flags of its topmost mount."""
    return {
        entry.point: sum(_MOUNT_FLAGS.get(option, 0) for option in entry.options.split(","))
        for entry in kernel_tables.mounts()
    }


@contextlib.contextmanager
def file_rights_of(uid: int, gid: int, groups: list[int]) -> Iterator[None]:
    """Gives root only a user's access to files for the duration of the block. It keeps the right to mount."""
    os.setgroups(groups)
    libc.setfsgid(gid)
    libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(os.getegid())


def forbid_new_privileges() -> None:
    """Makes setuid programs, such as sudo and crontab, gain no rights in this process and its descendants."""
    check(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "give up privileges")


def set_dumpable(is_dumpable: bool) -> None:
    """Decides whether other processes of the same user may read this one's memory and descriptors."""
    check(libc.prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0), "protect the sandbox's memory")


def set_name(name: bytes) -> None:
    """Replaces the name and the command line that `ps` shows for this process."""
    libc.prctl(_PR_SET_NAME, name, 0, 0, 0)
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if start and end - start > len(name):
        ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)


def set_subreaper(is_subreaper: bool) -> bool:
    """Decides whether orphaned descendants become this process's children, and returns whether that worked."""
    return bool(libc.prctl(_PR_SET_CHILD_SUBREAPER, int(is_subreaper), 0, 0, 0) == 0)


def is_subreaper() -> bool:
    answer = ctypes.c_int()
    libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(answer), 0, 0, 0)
    return bool(answer.value)


def syscall(number: int, *arguments: int | bytes) -> int:
    """Makes a system call that the C library has no function for. Bytes are passed as a pointer."""
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments))
    return int(libc.syscall(*words))


def check(result: int, action: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action}: {os.strerror(number)}")
    return result
