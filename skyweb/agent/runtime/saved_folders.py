"""The folders that a worker keeps for one user's later jobs: package environments, and large workdirs.

jobs/saved/KEY.RANDOM/      a folder, which never changes once it is published
jobs/saved/KEY              a link to that folder, which publishes it; its time is that of last use
jobs/ID.data/uses/NAME      keeps the folder of that name from being deleted for as long as the job has files

A folder with neither a link nor a use is garbage. So a job that is killed, or whose disk fills, publishes nothing.
"""

import contextlib
import fcntl
import functools
import glob
import hashlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

FOLDER = "saved"


def key_for(kind: str, owner: str, *inputs: object) -> str:
    """Keys of one kind and owner are the same up to their last `-`."""
    return f"{_boot_id()}-{kind}-{owner}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


def is_current(key: str) -> bool:
    """Folders are not synced to disk, so a key holds only until the machine restarts."""
    return key.startswith(f"{_boot_id()}-")


class SavedFolders:
    def __init__(self, jobs: str) -> None:
        self._jobs, self._folder = jobs, Path(jobs, FOLDER)

    def use(self, key: str, data: str, is_touched: bool = True) -> Path | None:
        """Returns the published folder, if any. `data` is the folder that the agent keeps for the job that uses it."""
        with self._locked(), contextlib.suppress(FileNotFoundError):
            folder = self._folder / os.readlink(self._folder / key)
            if is_touched:
                os.utime(self._folder / key, follow_symlinks=False)
            return _note_use(folder, data)
        return None

    def release(self, folder: Path, data: str) -> None:
        """Undoes `use` before the job has ended."""
        Path(data, "uses", folder.name).unlink()

    def has(self, key: str) -> bool:
        return (self._folder / key).is_symlink()

    def keys(self, prefix: str = "") -> dict[str, float]:
        """Maps each published key to the Unix time of its last use, latest first."""
        times = {}
        for link in self._folder.glob(f"{prefix}*"):
            with contextlib.suppress(FileNotFoundError):
                if link.is_symlink() and not link.suffix:
                    times[link.name] = link.lstat().st_mtime
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    def claim(self, key: str, wait: bool) -> int | None:
        """Returns a descriptor that keeps other processes from claiming the key until it is closed, or else None."""
        self._folder.mkdir(mode=0o711, exist_ok=True)
        descriptor = os.open(self._folder / ".claims", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, zlib.crc32(key.encode()))
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return None
        return descriptor

    def draft(self, key: str, data: str) -> Path:
        """Returns a new, empty folder for `publish`."""
        with self._locked():
            draft = Path(tempfile.mkdtemp(prefix=f"{key}.", dir=self._folder))
            draft.chmod(0o711)  # A job without mounts reads its files by their real path.
            return _note_use(draft, data)

    def publish(self, key: str, draft: Path) -> None:
        if not _boot_id():
            os.sync()
        with self._locked():
            (self._folder / key).unlink(missing_ok=True)
            (self._folder / key).symlink_to(draft.name)

    def withdraw(self, key: str) -> None:
        """Makes the key's folder garbage, once no job uses it."""
        with self._locked():
            (self._folder / key).unlink(missing_ok=True)

    def is_in_use(self, key: str) -> bool:
        return any(name.startswith(f"{key}.") for name in self._in_use())

    def garbage(self) -> list[str]:
        """No job can begin to use the folders that this returns."""
        with self._locked():
            kept = self._in_use() | {os.readlink(self._folder / key) for key in self.keys()}
            return [str(path) for path in self._folder.glob("?*.*") if path.name not in kept]

    def _in_use(self) -> set[str]:
        return set(map(os.path.basename, glob.glob(f"{glob.escape(self._jobs)}/*.data/uses/*")))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o711, exist_ok=True)
        with open(os.open(self._folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _note_use(folder: Path, data: str) -> Path:
    Path(data, "uses").mkdir(parents=True, exist_ok=True)
    Path(data, "uses", folder.name).touch()
    return folder


@functools.cache
def _boot_id() -> str:
    """Only Linux has one."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""
