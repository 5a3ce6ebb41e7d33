"""Refuses the few system calls by which a job could get round its sandbox. A refusal passes to every descendant."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from skyweb.agent.system import linux


class _Calls(NamedTuple):
    """The numbers of system calls on one architecture."""

    add_key: int  # `request_key` and `keyctl` follow it.
    clone: int
    unshare: int


# By the kernel's AUDIT_ARCH. A 64-bit machine also runs its 32-bit relative's programs.
_ARCHITECTURES = {
    0xC000003E: _Calls(248, 56, 272),  # x86-64
    0x40000003: _Calls(286, 120, 310),  # i386
    0xC00000B7: _Calls(217, 220, 97),  # AArch64
    0x40000028: _Calls(309, 120, 337),  # ARM
    0xC0000015: _Calls(269, 120, 282),  # POWER
    0xC00000F3: _Calls(217, 220, 97),  # RISC-V
}
_SECCOMP = {"x86_64": 317, "aarch64": 277, "ppc64le": 358, "riscv64": 277}
# For each machine: its AUDIT_ARCH, `prctl`, and the calls that get or set a user id, groups, capabilities or an owner.
_GENERIC_ID_CALLS = (54, 55, 91, 143, 144, 145, 146, 147, 149, 159, 174, 175, 176, 177)
_ID_CALLS = {
    "x86_64": (0xC000003E, 157, (92, 93, 94, 102, 104, 105, 106, 107, 108, 113, 114, 116, 117, 119, 126, 260)),
    "aarch64": (0xC00000B7, 167, _GENERIC_ID_CALLS),
    "ppc64le": (0xC0000015, 171, (16, 23, 24, 46, 47, 49, 50, 70, 71, 81, 95, 164, 169, 181, 184, 289)),
    "riscv64": (0xC00000F3, 167, _GENERIC_ID_CALLS),
}
_CLONE3, _X32, _NEW_USERS = 435, 0x40000000, 0x10000000
_SET_FILTER, _KEEP_SPECULATION = 1, 4  # Without that flag, kernels before 5.16 slow a filtered process down.
# Classic BPF, and the offsets in its input. All the architectures above are little-endian.
_LOAD, _AND, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x50000

# A code, the instructions to skip if its test holds and if it does not, and an operand.
Instruction = tuple[int, int, int, int]


def refuse_keyrings_and_clone3() -> None:
    """Programs see a kernel that has neither, and the C library falls back to `clone`.

    Keyrings are open to every process of their user id, in any namespace, and hold Kerberos tickets. The kernel still
    uses the account's keys for a job, as on NFS and AFS. `clone3` can start a process in any cgroup that its user id
    owns, whatever the mount or Landlock allows.
    """

    def program(calls: _Calls) -> list[Instruction]:
        numbers = (*range(calls.add_key, calls.add_key + 3), _CLONE3)
        return [instruction for number in numbers for instruction in _refuse(number, errno.ENOSYS)]

    _install(program)


def refuse_user_namespaces() -> None:
    def program(calls: _Calls) -> list[Instruction]:
        return [
            *_refuse(_CLONE3, errno.ENOSYS),  # A filter cannot read its flags. The C library falls back to `clone`.
            (_IF_EQUAL, 1, 0, calls.clone),
            (_IF_EQUAL, 0, 3, calls.unshare),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_IF_SET, 0, 1, _NEW_USERS),
            (_RETURN, 0, 0, _FAIL | errno.EPERM),
        ]

    _install(program)


def pretended_root() -> tuple[int, int, bytes]:
    """Returns the numbers of `prctl` and `unshare`, and a filter with which a process seems to be root.

    Each call in _ID_CALLS does nothing and returns 0, which is both success and root's id.
    """
    if os.uname().machine not in _ID_CALLS:
        return -1, -1, b""
    architecture, prctl, numbers = _ID_CALLS[os.uname().machine]
    checks = [(_LOAD, 0, 0, _NUMBER), *(instruction for number in numbers for instruction in _refuse(number, 0))]
    is_native = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 0, len(checks), architecture)]
    return prctl, _ARCHITECTURES[architecture].unshare, _pack([*is_native, *checks, (_RETURN, 0, 0, _ALLOW)])


def _pack(program: list[Instruction]) -> bytes:
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _refuse(number: int, error: int) -> list[Instruction]:
    return [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | error)]


def _install(checks_for: Callable[[_Calls], list[Instruction]]) -> None:
    """The process must have given up new privileges, or have CAP_SYS_ADMIN. A kernel without filters is left alone."""
    if not (call := _SECCOMP.get(os.uname().machine)) or struct.calcsize("P") != 8:
        return
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, calls in _ARCHITECTURES.items():
        checks = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, _X32 - 1), *checks_for(calls), (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(checks), architecture), *checks]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(_pack(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    for flags in (_KEEP_SPECULATION, 0):
        result = linux.syscall(call, _SET_FILTER, flags, header)
        if result == 0 or ctypes.get_errno() not in (errno.EINVAL, errno.ENOSYS):
            linux.check(result, "filter system calls")
            return
