"""Checks out a git workdir.

The first node to fetch the ref reports its commit to the server. All other nodes and attempts then use that commit.
"""

import json
import re
import shlex
import shutil
import time
from pathlib import Path

from skyweb import protocol
from skyweb.addresses import is_loopback
from skyweb.agent.data.confined import Confined
from skyweb.agent.system import commands
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.folder import Folder
from skyweb.agent.system.settings import WorkerSettings

_CREDENTIAL_HELPER = '!f() { echo "username=${GIT_USERNAME:-x-access-token}"; echo "password=$GIT_TOKEN"; }; f'
# The checkout leaves LFS pointers whatever filter the machine has, so that its files are fetched at once afterwards.
_NO_LFS_FILTER = ("-c", "filter.lfs.process=", "-c", "filter.lfs.smudge=", "-c", "filter.lfs.required=false")
_IN_LFS = ":(attr:filter=lfs)"


class Checkout:
    """Runs git in a sandbox, with none of the job's variables except its git credentials."""

    def __init__(
        self,
        settings: WorkerSettings,
        sandbox: Confined,
        source: protocol.Git,
        workdir: str,
        variables: dict[str, str],
        key: str,
    ) -> None:
        self._settings, self._sandbox, self._source, self._workdir = settings, sandbox, source, workdir
        self._environment = settings.environment | {
            "HOME": sandbox.home,
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file",
            "GIT_SSH_COMMAND": _ssh_command(settings, sandbox, key),
        }
        self._git_options = ["-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=300", "-c", "gc.auto=0"]
        self._wants_lfs = variables.get("GIT_LFS_SKIP_SMUDGE", "").lower() in ("", "0", "false")
        if variables.get("GIT_TOKEN") and (origin := re.match("https?://[^/]+", source.url)):
            self._environment |= {name: variables.get(name, "").strip() for name in ("GIT_TOKEN", "GIT_USERNAME")}
            # Offer GIT_TOKEN only to the repository's own host, since a submodule may be hosted anywhere. The empty
            # `credential.helper` disables the machine's own helpers, which might store the token.
            self._git_options += ["-c", "credential.helper="]
            self._git_options += ["-c", f"credential.{origin[0]}.helper={_CREDENTIAL_HELPER}"]

    def make(self, allocation: int) -> None:
        self._git("init", "--quiet")
        self._git("config", "remote.origin.url", self._source.url)
        self._git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        fetched = self._fetch(self._source.commit or self._source.ref or "HEAD")
        commit = self._source.commit or _pin_commit(self._settings, allocation, fetched)
        target = fetched if commit == fetched else self._fetch(commit)
        self._git(*_NO_LFS_FILTER, "checkout", "--quiet", "--force", "--detach", target)
        repositories = ["."]
        if Path(self._workdir, ".gitmodules").exists():
            self._git(*_NO_LFS_FILTER, "submodule", "update", "--quiet", "--init", "--recursive")
            listed = self._git("submodule", "--quiet", "foreach", "--recursive", r'printf "\0%s" "$displaypath"')
            repositories += listed.split("\0")[1:]
        if self._wants_lfs:
            self._fetch_lfs([one for one in repositories if "\0" in self._git("-C", one, "ls-files", "-z", _IN_LFS)])

    def _fetch_lfs(self, repositories: list[str]) -> None:
        if repositories and not shutil.which("git-lfs", path=self._environment["PATH"]):
            commands.write_notice(
                "this worker has no git-lfs, so the repository's LFS files are only pointers. Ask an admin to install"
                " git-lfs, or install it in `setup` and run `git lfs install && git lfs pull`"
            )
            return
        for repository in repositories:
            # Without a filter, git-lfs replaces no pointer, and the job's git takes the files for changed.
            for name in ("clean", "smudge"):
                self._git("-C", repository, "config", f"filter.lfs.{name}", f"git-lfs {name} -- %f")
            # With -c, a repository at a file:// URL would get this setting too.
            self._git("-C", repository, "config", "lfs.storage", f"{self._sandbox.cache}/git-lfs")
            code, output = self._run("-C", repository, "lfs", "pull")
            if code:
                reason = output.strip().partition("\n")[0]
                raise Unavailable(f"git-lfs cannot fetch its files, which GIT_LFS_SKIP_SMUDGE=1 leaves out: {reason}")
            self._git("-C", repository, "config", "--unset", "lfs.storage")

    def _fetch(self, ref: str) -> str:
        """Fetches a ref or commit, and returns its full hash."""
        try:
            self._git("fetch", "--quiet", "--depth=1", "origin", ref)
            ref = "FETCH_HEAD"
        except Unavailable:
            if not re.fullmatch("[0-9a-fA-F]{7,64}", ref):
                raise
            # An abbreviated hash cannot be fetched, and some servers refuse any fetch by hash. So fetch everything.
            shallow = Path(self._workdir, ".git/shallow").exists()
            self._git("fetch", "--quiet", "--tags", *["--unshallow"] * shallow, "origin")
        return self._git("rev-parse", "--verify", f"{ref}^{{commit}}").split()[-1]

    def _git(self, *arguments: str) -> str:
        source = self._source
        failure = f"cannot fetch {source.commit or source.ref or 'the default branch'} of {source.url}"
        code, output = self._run(*arguments)
        if code:
            raise Unavailable(f"{failure}: {commands.reason(output)}")
        return output

    def _run(self, *arguments: str) -> tuple[int, str]:
        git = shutil.which("git", path=self._environment["PATH"]) or "git"
        return self._sandbox.run([git, "-C", self._workdir, *self._git_options, *arguments], self._environment)


def _ssh_command(settings: WorkerSettings, sandbox: Confined, key: str) -> str:
    options = ["BatchMode=yes", "StrictHostKeyChecking=accept-new", "ConnectTimeout=30", "LogLevel=ERROR"]
    flags = ["-i", key, "-o", "IdentitiesOnly=yes"] if key else []
    if sandbox.home != settings.user.home:
        options.append(f'UserKnownHostsFile="{sandbox.cache}/skyweb-known-hosts"')
    return shlex.join(["ssh", *flags, *(f"-o{option}" for option in options)])


def _pin_commit(settings: WorkerSettings, allocation: int, commit: str) -> str:
    """Offers `commit` to the server, and returns the commit that the task must use.

    Retries until the server answers.
    """
    # Imported here, since these modules would add megabytes to every supervisor's memory.
    import http.client
    import urllib.request

    url = settings.url + protocol.COMMIT_ROUTE.format(allocation=allocation, commit=commit)
    request = urllib.request.Request(url, method="POST")
    request.add_unredirected_header(
        "Authorization", f"Bearer {Folder(Path(settings.folder)).token.read_text().strip()}"
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_loopback(url) else None))
    while True:
        try:
            with opener.open(request, timeout=30) as response:
                return str(json.load(response)["commit"])
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "code", None) in (401, 403, 404):
                raise Unavailable(f"the server did not record the commit: {error}") from None
        time.sleep(1)
