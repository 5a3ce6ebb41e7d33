"""Which git commit a launch records, and when it is marked dirty."""

import shutil
import subprocess
from pathlib import Path

import pytest

from skyweb.client import Client, TaskFile
from skyweb.client.submission import request_body
from skyweb.client.task_file import parse_task

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
IN_CODE, AT_TOP, ALONE, MOUNTED = "workdir: code", "workdir: .", "run: a", "file_mounts: {~/n: notes.txt}"
START = """git init -q . && mkdir code && echo 1 | tee code/a.py code/b.py notes.txt && echo '*.log' >.gitignore
git add . && git commit -qm first"""
SUBMODULE = """git init -q code/lib && (cd code/lib && echo 1 >c.py && git add . && git commit -qm lib)
git submodule add -q ./code/lib code/lib && git commit -qm add"""
SKIPS_B = "echo 'b*' >code/.skyignore && git add . && git commit -qm skip"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Creates a git checkout with the given task file, runs a script in it, and returns its commit."""
    (top := tmp_path / "checkout").mkdir()
    monkeypatch.chdir(top)
    (tmp_path / "config").write_text("[user]\nname = a\nemail = a@b.test\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))

    def make(text, change):
        (top / "task.yaml").write_text(text + "\n")
        return subprocess.check_output(["bash", "-ec", f"{START}\n{change}\ngit rev-parse HEAD"], text=True).split()[-1]

    return make


@pytest.mark.parametrize(
    ("text", "change", "mark"),
    [
        (AT_TOP, "", ""),
        (AT_TOP, "touch -d 2001-01-01 code/a.py; mkdir empty", ""),
        (AT_TOP, "echo 2 >code/a.py", "-dirty"),
        (IN_CODE, "echo 2 >code/a.py", "-dirty"),
        (IN_CODE, "echo 2 >code/new.py; git add .", "-dirty"),
        (IN_CODE, "rm code/a.py", "-dirty"),
        (IN_CODE, "chmod +x code/a.py", "-dirty"),
        (IN_CODE, "git config status.showUntrackedFiles no; echo 2 >'code/né w.py'", "-dirty"),
        (IN_CODE, "git update-index --assume-unchanged code/a.py", ""),
        (IN_CODE, "git update-index --assume-unchanged code/a.py; echo 2 >code/a.py", "-dirty"),
        (IN_CODE, "git update-index --skip-worktree code/a.py; echo 2 >code/a.py", "-dirty"),
        (IN_CODE, "echo 2 >notes.txt; touch new.txt code/ignored.log", ""),
        (IN_CODE, f"{SKIPS_B}; echo 2 | tee code/b.py code/big.bin", ""),
        (IN_CODE, f"{SKIPS_B}; touch code/uploaded.log", "-dirty"),
        (IN_CODE, SUBMODULE, ""),
        (IN_CODE, f"{SUBMODULE}; echo 2 >code/lib/c.py", "-dirty"),
        (IN_CODE, f"{SUBMODULE}; touch code/lib/new.py", "-dirty"),
        ("workdir: out.log", "mkdir out.log; touch out.log/built", "-dirty"),
        (f"{IN_CODE}\n{MOUNTED}", "", ""),
        (f"{IN_CODE}\n{MOUNTED}", "echo 2 >notes.txt", "-dirty"),
        (f"{IN_CODE}\nfile_mounts: {{~/d: ../data}}", "touch ../data", ""),
        (f"{IN_CODE}\n---\n{AT_TOP}", "echo 2 >notes.txt", "-dirty"),
        (ALONE, "echo 2 >code/a.py", ""),
        (ALONE, "echo '# edited' >>task.yaml", "-dirty"),
        (ALONE, "git rm -q --cached task.yaml; git commit -qm drop", "-dirty"),
    ],
)
def test_a_launch_is_the_commit_only_if_all_that_it_sends_is(checkout, text, change, mark):
    commit = checkout(text, change)
    task, index = TaskFile.read("task.yaml"), Path(".git/index").read_bytes()
    assert request_body(task, None, parse_task(task), ())["git_commit"] == commit + mark
    assert Path(".git/index").read_bytes() == index  # The index may be uploaded, so it must not change.


def test_the_tree_is_looked_at_before_a_long_upload(checkout, monkeypatch):
    commit, client = checkout(IN_CODE, "echo 2 >code/a.py"), Client("http://unused.test", "token")
    monkeypatch.setattr("skyweb.client.uploads.upload", lambda *_: subprocess.check_call(["git", "stash", "-q"]))
    assert client.prepare("task.yaml")["git_commit"] == f"{commit}-dirty"
