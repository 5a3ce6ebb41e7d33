"""The checks that only a server's machine can make."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection

from jobs.log_stores import registry as log_stores
from pools.models import ForeignMachine
from skyweb.base.db import schema
from skyweb.base.scheduler_status import SchedulerStatus
from skyweb.base.wording import listed
from skyweb.ops.backup import key_check
from skyweb.ops.doctor import Result, remote, verdict
from users import policy, server_settings
from users.models import Role, User

TOO_LITTLE_GIB, LITTLE_GIB = 0.25, 5
PRIVATE = ("*.key", "skyweb.sqlite3", "client.json", "logs", "uploads", "outputs")
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs", "fuse.glusterfs")


def variables() -> set[str]:
    """The names of the server's settings, without their prefix."""
    groups = server_settings.effective()
    groups.pop("Also in the environment", None)
    return {name.removeprefix("SKYWEB_") for group in groups.values() for name in group}


def checks() -> Iterator[Result]:
    try:
        yield from _home()
    except OSError as error:
        advice = "Set SKYWEB_HOME as the server has it, and run this as its user. `skyweb manage migrate` makes a home."
        yield Result("home", "fault", f"{error.filename}: {error.strerror}. {advice}")
    try:
        yield from _database()
    except ImproperlyConfigured as error:
        yield Result("migrations", "fault", str(error))
    except (Error, OSError) as error:
        why = " ".join(str(error).split()).rstrip(".")
        yield Result("database", "fault", f"{why}. Check that it runs, and SKYWEB_DATABASE_URL and SKYWEB_HOME.")
    routes = partial(import_module, "skyweb.ops.plugins")
    for subject, load in (("policy", policy.load), ("log stores", log_stores.configured), ("plugins", routes)):
        try:
            load()
        except ImproperlyConfigured as error:
            yield Result(subject, "fault", str(error))
    yield remote.scheduler(SchedulerStatus.read().alive)
    if settings.PUBLIC_URL:
        yield from remote.address_checks("public URL", settings.PUBLIC_URL)
    if os.environ.get("SKYWEB_LOCAL_URL", "").strip():  # Otherwise `skyweb up` may have chosen another.
        yield from remote.address_checks("local URL", settings.LOCAL_URL)


def _home() -> Iterator[Result]:
    home = settings.HOME
    private = [path for pattern in PRIVATE for path in home.glob(pattern)]
    folders = [path for path in (home, *private) if path.stat() and path.is_dir()]
    locked = [path for path in (home, *private, *home.glob("*.lock")) if not os.access(path, os.R_OK | os.W_OK)]
    owner = home.stat().st_uid
    roots = [path for path in home.iterdir() if owner and path.lstat().st_uid == 0 and path.name != "lost+found"]
    # A group may be how a container's user is given its volume.
    exposed = [path for path in private if path.stat().st_mode & 0o006 and home.stat().st_mode & 0o001]
    yield verdict(
        "home",
        str(home),
        (locked and f"This user cannot write {listed(locked, 3)}. Run this as the server's user, or `chown -R` {home}.")
        or (exposed and f"Every user of this machine can read {listed(exposed, 3)}. Run `chmod o-rwx` on each."),
        roots and f"Root owns {listed(roots, 3)}. Unless the server runs as root, run `chown -R {owner} {home}`.",
    )
    free, fullest = min((shutil.disk_usage(folder).free / settings.GIB, folder) for folder in folders)
    room = f"{free:,.1f} GiB free for {fullest}."
    advice = f"Only {room} Free some space, or set retention limits."
    yield verdict("disk", room, free < TOO_LITTLE_GIB and advice, free < LITTLE_GIB and advice)


def _database() -> Iterator[Result]:
    name, shared = connection.settings_dict["NAME"], ""
    if connection.vendor == "sqlite":
        if not (name.exists() and name.stat().st_size):  # Connecting would make it.
            yield Result(
                "database", "fault", f"{name} is missing or empty. Run `skyweb up`, or `skyweb manage migrate`."
            )
            return
        if (kind := _file_system(name)).startswith(NETWORK_FILE_SYSTEMS):
            shared = f"{name} is on {kind}, where SQLite can be corrupted. Use a local disk, or PostgreSQL."
    connection.ensure_connection()
    version = ".".join(map(str, connection.get_database_version()))
    yield verdict("database", f"{connection.display_name} {version}: {name}", shared)
    schema.require_current()
    yield Result("migrations", "ok", "All are applied.")
    yield verdict("keys", "Every stored secret can be decrypted.", key_check.trouble())
    if machines := list(ForeignMachine.objects.order_by("id")):
        advice = "If none does, `skyweb infra remove-machine` stops paying for them."
        yield Result("machines", "warning", f"Another copy of this server may use {listed(machines, 3)}. {advice}")
    if not User.objects.filter(role=Role.ADMIN, is_active=True).exists():
        yield Result("admin", "fault", "There is no admin. Run `skyweb manage createsuperuser`.")


def _file_system(path: Path) -> str:
    kinds = {}
    with suppress(OSError):
        kinds = {Path(words[1]): words[2] for words in map(str.split, Path("/proc/mounts").read_text().splitlines())}
    return next((kinds[folder] for folder in path.resolve().parents if folder in kinds), "")
