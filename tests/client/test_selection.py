"""What an upload holds besides plain files: links, git's own files and special files."""

import os
import shutil
import socket
import stat
import subprocess

import pytest

from skyweb.client import git_folders
from skyweb.client.selection import select

START = """git init -q main && cd main && mkdir src && echo 1 >src/a && git add . && git commit -qm first
git tag -am one v1 && git remote add origin https://ada:hunter2@git.test/main
git init -q ../lib && (cd ../lib && echo 1 >c && git add . && git commit -qm lib)
git submodule add -q "$PWD/../lib" lib && git commit -qm second"""
WORKTREE = "git worktree add -q ../tree && cd ../tree && git commit -q --allow-empty -m third"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[user]\nname = a\nemail = a@b.test\n[protocol.file]\nallow = always\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def sh(folder, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True)


def deliver(selection, home):
    """Writes the selected files to another folder, and deletes `home`, which a worker cannot see."""
    (job := home.with_name("job")).mkdir()
    for file in sorted(selection.files):
        if stat.S_ISDIR(file.mode):
            (job / file.name).mkdir()
        elif file.link:
            (job / file.name).symlink_to(file.link)
        elif file.name in selection.elsewhere:
            (job / file.name).write_bytes(selection.read_elsewhere(file, 0, file.size))
        else:
            shutil.copy(selection.root / file.name, job / file.name)
    shutil.rmtree(home)
    return job


@pytest.mark.parametrize(
    "target",
    [
        "../data/x",
        "$PWD/data/x",
        "../../project/data/x",
        "$PWD/../alias/data/x",
        "../via/x",
        "../hidden/x",
        "$PWD/../far",
    ],
)
def test_a_link_to_a_file_of_the_upload_works_in_the_job(home, target):
    sh(home, "mkdir -p project/data project/src; ln -s project alias; ln -s project/data/x far")
    script = "echo here >data/x; ln -s $PWD/data via; ln -s data hidden; echo hidden >.skyignore; ln -s $PWD top"
    sh(home / "project", f"{script}; ln -s {target} src/link")
    selection = select(home / "alias")
    job = deliver(selection, home)
    assert (sh(job, "cat top/src/link"), selection.warnings) == ("here\n", [])


@pytest.mark.parametrize(
    ("target", "warning"),
    [
        ("../project-data", "point outside the folder"),
        ("/scratch", "point outside the folder"),
        ("..", "point outside the folder"),
        ("big", "point at something that is left out"),
        ("big/x", "point at something that is left out"),
        ("absent", "lead nowhere, here and in the job"),
    ],
)
def test_a_link_that_leads_nowhere_in_the_job_is_named(home, target, warning):
    sh(home, f"mkdir -p project/big project-data; cd project; touch big/x; echo big >.skyignore; ln -s {target} data")
    selection = select(home / "project")
    [given] = selection.warnings
    assert (warning in given, f"data -> {target}" in given) == (True, True)
    assert [file.link for file in selection.files if file.link] == [target]


@pytest.mark.parametrize(
    ("script", "folder", "inner"),
    [
        ("", "main", "lib"),
        ("", "main/lib", "."),
        (WORKTREE, "tree", "."),
        (f"{WORKTREE}; git submodule -q update --init", "tree", "lib"),
        ("git gc -q; git clone -q --bare . ../bare; git -C ../bare worktree add -q ../tree", "tree", "."),
        ("git worktree add -q --detach inner v1", "main", "inner"),
        ("echo /.git >.skyignore", "main", "lib"),
    ],
)
def test_git_works_in_the_job_as_in_a_plain_clone(home, script, folder, inner):
    sh(home, f"{START}\n{script}")
    questions = f"cd {inner}; touch new; git rev-parse HEAD; git describe --always; git log --oneline; git status -s"
    expected, selection = sh(home / folder, questions), select(home / folder, is_workdir=True)
    job = deliver(selection, home)
    assert (sh(job, questions), selection.warnings) == (expected, [])
    assert not any(b"hunter2" in (job / name).read_bytes() for name in selection.elsewhere)


@pytest.mark.parametrize(
    ("script", "folder", "warning"),
    [
        ("", "main/src", "is uploaded without the `.git` of"),
        (WORKTREE, "tree", "which is over the limit"),
        (f"{WORKTREE}; rm -rf ../main", "tree", "names a repository that git cannot open"),
        ("git clone -q --shared . ../thin", "thin", "names objects outside the upload"),
    ],
)
def test_launch_warns_if_git_will_not_work_unless_it_is_left_out(home, monkeypatch, script, folder, warning):
    monkeypatch.setattr(git_folders, "MAX_BYTES", 100)
    sh(home, f"{START}\n{script}")
    selection = select(home / folder, is_workdir=True)
    [given] = selection.warnings
    assert (warning in given, selection.elsewhere) == (True, {})
    (home / folder / ".skyignore").write_text(".git")
    assert select(home / folder, is_workdir=True).warnings == []


def test_a_subfolder_of_a_checkout_that_is_not_code_gives_no_warning(home):
    sh(home, f"{START}; mkdir untracked")
    assert select(home / "main/src").warnings == select(home / "main/untracked", is_workdir=True).warnings == []


def test_special_files_are_named_and_odd_names_are_shown_escaped(home, monkeypatch):
    monkeypatch.chdir(home)
    os.mkfifo(b"pipe\n\x1b\xff")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("sock")
    selection = select(home)
    assert selection.files == []
    assert list(selection.notices(".")) == [
        r"Left out of . because of their type (socket, pipe or device): pipe\n\x1b\udcff, sock"
    ]
