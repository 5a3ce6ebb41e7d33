"""Which files `.skyignore` and `.gitignore` leave out of an upload."""

import shutil
import subprocess
import sys

import pytest

from skyweb.client import ClientError, git
from skyweb.client.ignore import select

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def make(root, *names, **texts):
    for name, text in {**dict.fromkeys(names, ""), **{f".{name}": text for name, text in texts.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def run_git(folder, *arguments):
    identity = ["-c", "user.name=owner", "-c", "user.email=owner@example.com"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def files(folder):
    names = {entry.name for entry in select(folder).entries if not (folder / entry.name).is_dir()}
    return {name for name in names if not {".git", ".gitignore", ".skyignore"} & set(name.split("/"))}


TREE = {"a.log", ".b.log", "src/c.log", "data/x", "src/data/y", "src/build", "build/z", "v1", "v[", "a b"}


@pytest.mark.parametrize(
    ("line", "left_out"),
    [
        ("*.log", {"a.log", "src/c.log"}),
        (".*.log", {".b.log"}),
        ("/*.log", {"a.log"}),
        ("data", {"data/x", "src/data/y"}),
        ("  /data/  ", {"data/x"}),
        ("build/", {"build/z"}),
        ("src/data", {"src/data/y"}),
        ("./a b", {"a b"}),
        ("/src/**/y", {"src/data/y"}),
        ("v[0-9]", {"v1"}),
        ("v[!0-9]", {"v["}),
        ("v[", {"v["}),
        ("v?", {"v1", "v["}),
        ("# data", set()),
        ("ata", set()),
    ],
)
def test_skyignore_lines_are_shell_globs(root, line, left_out):
    make(root, *TREE, skyignore=line)
    assert files(root) == TREE - left_out


def test_skyignore_warns_that_it_cannot_bring_a_file_back(root):
    make(root, "a.log", skyignore="*.log\n!a.log")
    assert files(root) == set()
    assert ".skyignore:2: `!`" in select(root).warnings[0]


def test_a_broken_pattern_is_named(root):
    make(root, skyignore="ok\n[z-a]")
    with pytest.raises(ClientError, match=r"\.skyignore:2"):
        select(root)


@pytest.mark.parametrize("name", [".skyignore", ".gitignore"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ignore_files_saved_on_windows_work(root, name, encoding):
    make(root, "data/x", "a.log", "keep")
    (root / name).write_bytes("data/\r\n*.log\r\n".encode(encoding))
    assert files(root) == {"keep"}


@pytest.mark.parametrize("name", [".skyignore", ".gitignore"])
@pytest.mark.parametrize("content", ["data/\n".encode("utf-16-le"), "données/\n".encode("latin-1")])
def test_an_ignore_file_in_another_encoding_is_refused(root, name, content):
    (root / name).write_bytes(content)
    with pytest.raises(ClientError, match=rf"/\{name}:1: .*; save the file as UTF-8"):
        select(root)


@pytest.mark.parametrize("name", [".skyignore", ".gitignore"])
def test_a_pattern_with_accents_matches_in_the_ascii_locale(root, name):
    make(root, "données/x", "kept")
    (root / name).write_bytes("données/\n".encode())
    script = "import pathlib, skyweb.client.ignore as i; print(*(e.name for e in i.select(pathlib.Path()).entries))"
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "SKYWEB_HOME": str(root.parent)}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, env=env) == f"{name} kept\n".encode()


@pytest.mark.parametrize("in_checkout", [False, pytest.param(True, marks=needs_git)])
def test_gitignore_gives_one_answer_inside_and_outside_a_checkout(root, in_checkout):
    kept = {"train.py", "logs/.keep", "src/wanted.log", "src/main.py"}
    make(root, *kept, "data/x", "a.log", ":odd.log", "logs/1", "only/b.log", "src/c.log", "src/cache/d")
    (root / ".gitignore").write_bytes("data/\r\n*.log\r\nlogs/*\r\n!logs/.keep\r\n".encode("utf-8-sig"))
    make(root / "src", gitignore="!wanted.log\ncache\n")
    if in_checkout:
        run_git(root, "init")
    assert files(root) == kept
    assert {cause: set(names) for cause, names in select(root).left_out.items()} == {
        ".gitignore": {"data/", "a.log", ":odd.log", "logs/1", "only/b.log", "src/c.log"},
        "src/.gitignore": {"src/cache/"},
    }


@needs_git
def test_a_checkout_keeps_tracked_files_and_obeys_rules_from_above_and_from_nested_checkouts(root):
    make(root, "app/tracked.log", "app/new.log", "app/lib/own.log", "app/lib/x.o", gitignore="*.log")
    make(root / "app/lib", gitignore="*.o")
    run_git(root, "init")
    run_git(root / "app/lib", "init")
    run_git(root, "add", "--force", "app/tracked.log")
    assert files(root / "app") == {"tracked.log", "lib/own.log"}
    assert select(root / "app").left_out == {str(root / ".gitignore"): ["new.log"], "lib/.gitignore": ["lib/x.o"]}
    assert ".git/HEAD" in {entry.name for entry in select(root).entries}


@needs_git
@pytest.mark.parametrize("rule", ["data", "data/", "/data/*", "data/**"])
def test_an_ignored_folder_that_is_named_outright_travels(root, rule):
    make(root, "data/x", "data/deep/y", gitignore=rule)
    run_git(root, "init")
    assert files(root / "data") == {"x", "deep/y"}
    assert files(root / "data/deep") == {"y"}


@needs_git
def test_the_commit_is_that_of_the_checkout(root):
    assert git.commit(root) is None
    run_git(root, "init")
    assert git.commit(root) is None
    run_git(root, "commit", "--allow-empty", "-m", "Start")
    assert git.commit(root) == run_git(root, "rev-parse", "HEAD").strip()


def test_gitignore_works_without_git(root, monkeypatch):
    make(root, "data/x", "keep", gitignore="data")
    monkeypatch.setenv("PATH", str(root))
    assert files(root) == {"keep"}


def test_skywebs_own_state_never_travels(root, monkeypatch):
    make(root, "keep", "deep/state/client.json", skyignore="")
    monkeypatch.setenv("SKYWEB_HOME", str(root / "deep/state"))
    assert files(root) == {"keep"}
    assert select(root).left_out == {"SKYWEB_HOME": ["deep/state/"]}
    with pytest.raises(ClientError, match="never uploaded"):
        select(root / "deep/state")
