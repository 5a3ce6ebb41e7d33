"""What an upload holds besides plain files: links, git's own files and special files."""

import os
import shutil
import socket
import stat
import subprocess

import pytest

from skyweb.client.files import git_folders, git_packs
from skyweb.client.files.selection import select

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
    monkeypatch.setenv("SKYWEB_HOME", str(tmp_path / "client"))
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
        (f"{WORKTREE}; echo 2 >src/a; git add src; git update-index --split-index", "tree", "."),
        ("git clone -q --depth=1 file://$PWD ../thin; git -C ../thin worktree add -q ../tree", "tree", "."),
        ("echo /.git >.skyignore", "main", "lib"),
    ],
)
def test_git_works_in_the_job_as_in_a_plain_clone(home, script, folder, inner):
    sh(home, f"{START}\n{script}")
    questions = f"cd {inner}; touch new; git rev-parse HEAD; git describe --always; git log --oneline; git status -s"
    questions += "; git diff --cached"
    expected, selection = sh(home / folder, questions), select(home / folder)
    job = deliver(selection, home)
    assert (sh(job, questions), selection.warnings) == (expected, [])
    assert not any(b"hunter2" in (job / name).read_bytes() for name in selection.elsewhere)


@pytest.mark.parametrize(
    ("script", "folder", "warning"),
    [
        (f"{WORKTREE}; touch ../../client", "tree", "which cannot be packed"),
        (WORKTREE, "tree", "which is over the limit"),
        (f"{WORKTREE}; rm -rf ../main", "tree", "names a repository that git cannot open"),
        ("git clone -q --shared . ../thin", "thin", "names objects outside the upload"),
    ],
)
def test_launch_warns_if_git_will_not_work_unless_it_is_left_out(home, monkeypatch, script, folder, warning):
    monkeypatch.setattr(git_folders, "MAX_BYTES", 100 if "limit" in warning else 1 << 20)
    sh(home, f"{START}\n{script}")
    selection = select(home / folder)
    [given] = selection.warnings
    assert (warning in given, selection.elsewhere) == (True, {})
    (home / folder / ".skyignore").write_text(".git")
    assert select(home / folder).warnings == []


def test_a_worktree_sends_no_other_branch_and_no_stash(home):
    others = """git checkout -qb other; echo branch >x; git add x; git commit -qm private; git tag later
    git checkout -q -; echo stash >.env; git stash -qu; git gc -q; echo staged >y; git add y"""
    sh(home, f"{START}; {WORKTREE}; cd ../main; {others}")
    job = deliver(select(home / "tree"), home)
    contents = sh(job, "git fsck --strict; git cat-file --batch-all-objects --batch | tr -cs a-z ' '").split()
    assert "third" in contents and not {"branch", "stash", "staged", "private"} & set(contents)
    assert sh(job, "git for-each-ref --format='%(refname)'").split() == ["refs/heads/tree", "refs/tags/v1"]


def test_a_commit_in_a_worktree_leaves_the_pack_of_its_older_history_as_it_was(home, monkeypatch):
    def packs():
        return {file for file in select(home / "tree").files if file.name.endswith(".pack")}

    monkeypatch.setattr(git_packs, "RECENT_COMMITS", 2)
    sh(home, f"{START}; git worktree add -q ../tree")
    first = packs()
    assert packs() == first
    sh(home / "tree", "git commit -q --allow-empty -m third")
    assert (len(first & (second := packs())), len(second)) == (1, 2)
    assert len(sh(deliver(select(home / "tree"), home), "git fsck; git log --oneline").splitlines()) == 3


def test_only_the_newest_packs_are_kept(home, monkeypatch):
    monkeypatch.setattr(git_packs, "MAX_KEPT_BYTES", 4 << 20)
    sh(home, f"{START}; {WORKTREE}")
    for _ in range(3):
        sh(home / "tree", "git commit -q --allow-empty -m more")
        select(home / "tree")
    assert len(list(home.glob("../client/git-packs/*"))) == 2


def test_a_subfolder_of_a_checkout_has_no_repository_and_gives_no_warning(home):
    sh(home, START)
    selection = select(home / "main/src")
    assert ([file.name for file in selection.files], selection.warnings) == (["a"], [])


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
