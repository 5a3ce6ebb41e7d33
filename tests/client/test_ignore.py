"""Which files `.skyignore` and `.gitignore` leave out of an upload."""

import random
import shutil
import subprocess
import sys

import pytest

from skyweb.client import ClientError
from skyweb.client.files import git
from skyweb.client.files.selection import select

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
    names = {entry.name for entry in select(folder).files if not (folder / entry.name).is_dir()}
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


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("*.csv\n!labels.csv", {"labels.csv", "data/labels.csv", "data/deep/notes", "!x"}),
        ("!labels.csv\n*.csv", {"data/deep/notes", "!x"}),
        ("*.csv\n!/labels.csv\n\\!x", {"labels.csv", "data/deep/notes"}),
        ("data/*\n!data/labels.csv", {"a.csv", "labels.csv", "data/labels.csv", "!x"}),
        ("data/**\n!data/labels.csv", {"a.csv", "labels.csv", "data/labels.csv", "!x"}),
        ("*\n!*/\n!notes", {"data/deep/notes"}),
        ("/*\n!/data/\n/data/*\n!deep", {"data/deep/notes"}),
    ],
)
def test_the_last_line_of_skyignore_that_matches_decides(root, text, kept):
    make(root, "a.csv", "labels.csv", "data/labels.csv", "data/b.csv", "data/deep/notes", "!x", skyignore=text)
    assert (files(root), select(root).warnings) == (kept, [])


IN_BOTH = [
    (
        "data/\n!data/raw/x",
        ":2: `!data/raw/x` cannot bring back data/raw/x, since data/ is left out. Leave out `data/*`",
    ),
    ("data\n!/data/**/x", ":2: `!/data/**/x` cannot bring back data/raw/x"),
    ("\ndata/  # big", ":2: `data/  # big` matches nothing: a comment must be on its own line."),
    ("data\\raw", ":1: `data\\raw` matches nothing: separate folders with `/`."),
    ('"data"', "quotes are part of the name"),
    ("*.{env,log}", "one pattern on each line"),
    ("*.log, *.tmp", "one pattern on each line"),
    ("- data", "alone on its line"),
    ("../project/data", "starts from the file's own folder"),
    ("ROOT/data", "starts from the file's own folder"),
]
IN_GITIGNORE = [("./data", ":1: `./data` matches nothing: write `/` for `./`."), ("  data", "remove the space")]
IN_SKYIGNORE = [
    ("/data\n!x", ":2: `!x` brings nothing back. `!` does not reach into what is left out: data/."),
    ("./data", ":1: `./data` also leaves out src/data/. Start it with `/`"),
    ("data/raw/", ":1: `data/raw/` also leaves out src/data/raw/."),
    ("*.env", ":1: `*.env` does not leave out .env: a wildcard skips a leading dot."),
    ("/*", ":1: `/*` does not leave out .cache/, .env:"),
    ("data\\*", "separate folders with `/`"),
    ("[^a]ata", "`[!a-z]`"),
]


@pytest.mark.parametrize(
    ("name", "in_checkout", "text", "warning"),
    [(".skyignore", False, *case) for case in IN_BOTH + IN_SKYIGNORE]
    + [(".gitignore", in_checkout, *case) for in_checkout in (False, True) for case in IN_BOTH + IN_GITIGNORE],
)
def test_a_line_that_does_other_than_it_seems_to_is_named(root, name, in_checkout, text, warning):
    make(root, "data/raw/x", "src/data/raw/y", ".env", ".cache/z")
    (root / name).write_text(text.replace("ROOT", str(root)))
    if in_checkout:
        run_git(root, "init")
    [given] = select(root).warnings
    assert given.startswith(f"{root / name}:")
    assert warning in given


@pytest.mark.parametrize(
    "text", ["*.env\n!.env", "*.env\n.env", "**/data/raw", "/data\n!/data/absent", "a #1", "/src/*"]
)
def test_lines_that_do_as_they_seem_to_give_no_warning(root, text):
    make(root, "data/raw/x", "src/data/raw/y", "src/.gitkeep", ".env", "a #1", skyignore=text)
    assert select(root).warnings == []


@pytest.mark.parametrize("name", ["src/.skyignore", ".skyignore.txt"])
def test_a_skyignore_that_is_not_read_is_named_if_it_lists_something(root, name):
    make(root, name, "src/data/x")
    (root / name).write_text("absent")
    assert select(root).warnings == []
    (root / name).write_text("data")
    [warning] = select(root).warnings
    assert warning.startswith(f"{root / name} does not leave out src/data/. Only {root}/.skyignore is read")


def test_what_is_in_most_projects_gives_no_warning(root):
    make(root, "__pycache__/a.pyc", "data/.DS_Store", "lib/a")
    (root / ".gitignore").write_bytes(b"__pycache__/\n.DS_Store\nIcon\r\r\nIcon[\r]\n")
    (root / "lib/.gitignore").write_text("build  # of another project")
    for folder in (root, root / "lib"):
        run_git(folder, "init")
    assert select(root).warnings == []
    make(root, skyignore="data/*")
    assert select(root).warnings == []


def test_a_skyignore_that_links_to_nothing_is_refused(root):
    (root / ".skyignore").symlink_to("gone")
    with pytest.raises(ClientError, match="link to nothing"):
        select(root)


@pytest.mark.parametrize("in_checkout", [False, True])
def test_files_that_travel_because_skyignore_replaces_gitignore_are_named(root, in_checkout):
    make(root, ".env", "venv/bin/python", "data/x", "a.log", gitignore="# Mine\n.env\nvenv/\ndata\n*.log")
    make(root, skyignore="*.log\n!data")
    if in_checkout:
        run_git(root, "init")
    assert files(root) == {".env", "venv/bin/python", "data/x"}
    [warning] = select(root).warnings
    assert warning.startswith(f"{root}/.gitignore:2: venv/, .env would be left out, but {root}/.skyignore replaces")


@pytest.mark.parametrize("content", ["data/".encode("utf-16"), b"data/\r*.log\r"])
def test_a_gitignore_that_git_cannot_read_is_named(root, content):
    (root / ".gitignore").write_bytes(content)
    run_git(root, "init")
    assert ".gitignore:1: git cannot read this" in select(root).warnings[0]


def test_a_line_that_takes_a_part_of_the_repository_is_named(root):
    make(root, "config/keys", skyignore="config\nhooks\n.git/objects")
    run_git(root, "init")
    [warning] = select(root).warnings
    assert ".skyignore:1: `config` also leaves out .git/config, which git needs." in warning


def test_an_accent_matches_however_it_is_composed(root):
    make(root, "cafe\u0301/x", "th\u00e9", skyignore="caf\u00e9\nthe\u0301")
    assert files(root) == set()


def test_gitignore_files_are_read_as_git_reads_them(root):
    names = ["a", "b", ".a", "ab", "a b", "1", "#", "!", "]"]
    globs = [
        *names[:6],
        "*",
        "**",
        "?",
        "a*",
        "*b",
        "[ab]",
        "[!a]",
        "[^a]",
        "[]]",
        "[[:digit:]]",
        "\\#",
        "\\!",
        "a\\ b",
    ]
    make(root, *(f"{folder}{name}" for folder in ("a/", "b/a/", "b/.a/b/") for name in names), *names[2:])
    run_git(root.parent, "init", "--bare", "kept-apart")
    chance = random.Random(0)
    for _ in range(40):
        for folder in (root, root / "b"):
            paths = ["/".join(chance.choices(globs, k=chance.choice([1, 1, 2, 3]))) for _ in range(4)]
            lines = [chance.choice(["", "", "/", "!"]) + path + chance.choice(["", "", "/", " "]) for path in paths]
            make(folder, gitignore="\n".join(lines))
        options = ["--git-dir=../kept-apart", "--work-tree=.", "ls-files", "-z", "--others", "--exclude-standard"]
        assert files(root) == set(run_git(root, *options).split("\0")) - {"", ".gitignore", "b/.gitignore"}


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
    script = "import pathlib, skyweb.client.files.selection as i\n"
    script += "print(*sorted(e.name for e in i.select(pathlib.Path()).files))"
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
    [warning] = select(root / "app").warnings
    assert warning.startswith(f"{root}/.gitignore:1: `*.log` does not leave out tracked.log, which git tracks.")
    assert ".git/HEAD" in {entry.name for entry in select(root).files}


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
