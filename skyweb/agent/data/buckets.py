"""One bucket of one job, through rclone."""

import json
import re
import subprocess
from pathlib import Path

from skyweb.agent.data import rclone as data_rclone
from skyweb.agent.data.mounts import Mounted
from skyweb.agent.runtime.settings import JobUser
from skyweb.agent.system import commands
from skyweb.agent.system.commands import Unavailable
from skyweb.protocol import Bucket

_QUICKLY = ("--retries=1", "--low-level-retries=3", "--contimeout=15s")
_MODES = {
    # Through a cache as well, since without one a file can be neither appended to nor rewritten in place.
    "MOUNT": {"vfs_cache_mode": "writes", "vfs_write_back": "100ms", "dir_cache_time": "5s"},
    "MOUNT_CACHED": {"vfs_cache_mode": "full", "vfs_write_back": "1s", "dir_cache_time": "10s"},
}


class Store:
    def __init__(self, bucket: Bucket, job: data_rclone.Variables, worker: data_rclone.Variables) -> None:
        self._bucket = bucket
        try:
            ways = data_rclone.remotes(bucket.url, job, worker)
        except ValueError as error:
            raise Unavailable(f"cannot reach {bucket.url}: {error}") from None
        self._remotes = [way for way in ways if bucket.own_identity or way.identity != data_rclone.WORKER]
        if not self._remotes:
            raise Unavailable(f"{bucket.url} needs credentials in `secrets`: the server's own are for admins")
        self.remote = self._remotes[0]
        self._is_file = False

    def rclone(self, *arguments: str, input: bytes = b"") -> "subprocess.CompletedProcess[bytes]":
        return subprocess.run(["rclone", *arguments], input=input, capture_output=True, env=self.remote.environment)

    def check(self) -> None:
        """Finds credentials that work. rclone would mount a missing bucket without a word."""
        failures = []
        for remote in self._remotes:
            self.remote = remote
            failure = f"cannot read {self._bucket.url} with {self.remote.identity}"
            command = ["rclone", "lsjson", "--stat", "--no-modtime", "--no-mimetype", *_QUICKLY, self.remote.path]
            try:
                self._is_file = not json.loads(commands.run(command, failure, env=self.remote.environment))["IsDir"]
                return
            except Unavailable as error:
                failures.append(str(error).replace("directory not found", "there is no such bucket"))
        raise Unavailable(failures[0])

    def copy(self, target: Path) -> None:
        if not self._is_file:
            target.mkdir()
        progress = ["--stats=30s", "--stats-one-line", "--stats-log-level=NOTICE"]
        commands.write_to_log(f"[skyweb: copying {self._bucket.url} to {self._bucket.destination}]")
        command = ["rclone", "copyto", "--transfers=16", *progress, self.remote.path, str(target)]
        commands.run_logged(command, f"cannot copy {self._bucket.url}", env=self.remote.environment)
        if "/" in self.remote.path and not self._is_file and not any(target.iterdir()):
            raise Unavailable(f"there is nothing at {self._bucket.url}")

    def mount(self, point: Path, cache: Path, user: JobUser, for_others: bool) -> Mounted:
        bucket = self._bucket
        if self._is_file:
            raise Unavailable(f"{bucket.url} is one file, so it cannot be mounted; use `mode: COPY`")
        point.mkdir()
        cache.mkdir(mode=0o700, parents=True)
        options = {"vfs_cache_max_size": "10G", **_MODES[bucket.mode], **bucket.cache, "cache_dir": str(cache)}
        options |= {"uid": str(user.uid), "gid": str(user.gid), "umask": "077", "file_perms": "0777"}
        if not re.search("[1-9]", options["vfs_write_back"]):  # With no delay, rclone loses a file that is renamed.
            options["vfs_write_back"] = _MODES["MOUNT"]["vfs_write_back"]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        flags += ["--read-only"] * bucket.read_only + ["--allow-other", "--default-permissions"] * for_others
        return Mounted(bucket.url, self.remote, point, cache, flags)
