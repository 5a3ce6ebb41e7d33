"""Small disks that a test can fill. Each is a mount of its own, so it needs root."""

import subprocess
from contextlib import contextmanager, suppress


@contextmanager
def small_disk(folder, mebibytes=48):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m,mode=711", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    assert disk.is_mount(), f"{disk} is not a disk of its own"
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))


@contextmanager
def filled(disk):
    fill(disk)
    yield
    (disk / "ballast").unlink()
