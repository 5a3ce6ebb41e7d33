"""Git workdirs, and a job's own ssh and git, against a real sshd."""

import pwd
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from skyweb.agent import bundle
from skyweb.protocol import Cause, Git
from tests.agent.conftest import serving, wait_for
from tests.support.ports import free_port
from tests.support.stores import require

pytestmark = pytest.mark.slow
UID = 61234  # Not nobody, who seems to own root's files in a user namespace.
# The agent's own mount namespace, in which its account has a home, and ssh_config includes files, as on most machines.
MACHINE = """set -e
mount -t tmpfs -o mode=755 ssh /etc/ssh; mkdir /etc/ssh/ssh_config.d; cd /etc/ssh
printf 'HostName 127.0.0.1\\nPort %s\\nInclude ssh_config.d/*.conf\\n' $PORT >ssh_config
echo 'Include /etc/ssh/more' >ssh_config.d/a.conf; echo 'HashKnownHosts yes' >more
mount --bind $PASSWD /etc/passwd; cd /; exec "$@"
"""


@pytest.fixture
def host(scratch):
    """An sshd that accepts one key for root, and a repository with a submodule."""
    require("sshd", "git")
    folder = scratch / "host"
    folder.mkdir()
    for name in ("key", "host-key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    git = "git -c user.name=a -c user.email=a@b -c protocol.file.allow=always"
    script = f"""git init -q part; cd part; echo code >file; git add .; {git} commit -qm a; cd ..; git init -q repo
        cd repo; {git} submodule -q add ../part 2>&-; ln -s {scratch}/account link; git add .; {git} commit -qm a"""
    commit = subprocess.check_output(f"{script}; git rev-parse HEAD", shell=True, cwd=folder, text=True).strip()
    Path("/run/sshd").mkdir(exist_ok=True)
    options = [f"ListenAddress=127.0.0.1:{(port := free_port())}", f"AuthorizedKeysFile={folder}/key.pub"]
    options += ["StrictModes=no", "PidFile=none", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
    command = [shutil.which("sshd"), "-D", "-f", "/dev/null", "-h", folder / "host-key"]
    with subprocess.Popen([*command, *(f"-o{option}" for option in options)]) as sshd:
        try:
            with socket.socket() as probe:
                wait_for(lambda: not probe.connect_ex(("127.0.0.1", port)))
            yield SimpleNamespace(port=port, key=(folder / "key").read_text(), repo=folder / "repo", commit=commit)
        finally:
            sshd.kill()


@pytest.mark.parametrize("agent", ["root", "ordinary", "landlock"])
def test_ssh_and_git_use_the_jobs_key_and_never_the_accounts(scratch, host, agent):
    home = scratch / "account"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/id_ed25519").write_text(host.key)
    (home / ".ssh/id_ed25519").chmod(0o600)
    for name in ("repo", "part"):
        shutil.copytree(host.repo.with_name(name), home / name, symlinks=True)
    subprocess.run(["chown", "-R", f"{UID}:{UID}", home], check=True)
    (scratch / "passwd").write_text(
        f"root:x:0:0::{pwd.getpwuid(0).pw_dir}:/bin/sh\nada:x:{UID}:{UID}::{home}:/bin/sh\n"
    )
    (scratch / "agent.pyz").write_bytes(bundle.build())
    program, flags = (sys.executable, "-m", "skyweb.agent"), ["--job-user=ada"]
    if agent != "root":
        ada = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env", f"HOME={home}")
        program, flags = (
            (*ada, "/usr/bin/python3", scratch / "agent.pyz"),
            ["--sandbox=landlock"] * (agent == "landlock"),
        )
    with serving(scratch) as worker:
        env = {"PORT": str(host.port), "PASSWD": str(scratch / "passwd")}
        worker.start(*flags, program=("unshare", "--mount", "sh", "-c", MACHINE, "sh", *program), env=env)

        def run(script, **fields):
            seen, log = worker.run(script, shared_paths=fields.pop("shared_paths", []), **fields)
            return seen.detail if seen.cause == Cause.BAD_FILES else log

        config = worker.upload({".": "Host lab\nUser root\nStrictHostKeyChecking no\nLogLevel ERROR"}, "~/.ssh/config")
        key = {"secrets": {"KEY": host.key}, "secret_files": {"~/.ssh/id_ed25519": "KEY"}}
        script = f"ssh lab echo hello; git clone -q lab:{host.repo.parent}/part; cat part/file"
        if agent != "landlock":  # There ssh takes the account's home from passwd.
            assert run(script, mounts=[config], **key) == "hello\ncode\n"

        remote, local = (Git(url, commit=host.commit) for url in (f"root@lab:{host.repo}", f"file://{home}/repo"))
        assert run("cat part/file; ls -A ~/.ssh 2>&-", git=remote, secrets={"GIT_SSH_KEY": host.key}) == "code\n"
        assert "Permission denied" in run("true", git=remote)
        assert "cannot fetch" in run("true", git=local, shared_paths=[f"{home}/repo:ro"])  # The submodule is hidden.
        opened = {"git": local, "shared_paths": [f"{home}/repo:ro", f"{home}/part:ro"]}
        key["secret_files"] = {"~/sky_workdir/link/.ssh/config": "KEY"}  # The repository's link leads to the account.
        assert "behind a link that leads out" in run("true", **opened, **key)
    assert [path.name for path in (home / ".ssh").iterdir()] == ["id_ed25519"]


def test_lfs_files_arrive_or_the_job_is_told_why_not(scratch, new_worker):
    require("git-lfs")
    git = "git -c user.name=a -c user.email=a@b -c protocol.file.allow=always"
    track = "git lfs install --local; git lfs track '*.bin'; echo ${PWD##*/} >weights.bin"
    script = f"""set -e; git init -q part; cd part; {track}; git add .; {git} commit -qm a; cd ..; git init -q repo
        cd repo; {track}; {git} submodule -q add ../part 'a part'; git add .; {git} commit -qm a; git rev-parse HEAD"""
    commit = subprocess.check_output(["bash", "-c", script], cwd=scratch, text=True).split()[-1]
    # A git-lfs that was downloaded: it is in a folder of its own, and nothing has set up its filter.
    (scratch / "bin").mkdir()
    shutil.copy(real := shutil.which("git-lfs"), scratch / "bin")
    hide = f'mount --bind /dev/null {real}; [ ! -e /etc/gitconfig ] || mount --bind /dev/null /etc/gitconfig; exec "$@"'
    program = ("unshare", "--mount", "sh", "-c", hide, "sh", sys.executable, "-m", "skyweb.agent")
    new_worker.start(program=program, env={"PATH": f"{scratch}/bin:/usr/bin"})
    subprocess.run(["chown", "-R", "nobody", scratch / "repo", scratch / "part"], check=True)

    def run(**fields):
        source = Git(f"file://{scratch}/repo", commit=commit)
        return new_worker.run("cat weights.bin */weights.bin; touch *.bin; git status --short", git=source, **fields)

    seen, log = run()
    assert (seen.detail, log) == ("", "repo\npart\n")
    assert run(env={"GIT_LFS_SKIP_SMUDGE": "1"})[1].count("oid sha256:") == 2
    shutil.rmtree(scratch / "part/.git/lfs/objects")
    seen, _ = run(owner="with-an-empty-cache")
    assert seen.cause == Cause.BAD_FILES and "git-lfs" in seen.detail
    (scratch / "bin/git-lfs").unlink()
    assert run()[1].startswith("[skyweb: this worker has no git-lfs")
