"""The layout stays as docs/internals/architecture.md shows it."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("jobs", "pools", "users", "skyweb")
SOURCE = [file for name in PACKAGES for file in ROOT.glob(f"{name}/**/*.py") if "migrations" not in file.parts]
MAX_MODULES = 21


def test_only_the_clis_folder_holds_many_modules():
    files = [file for file in (*SOURCE, *ROOT.glob("tests/**/*.py")) if not file.name.startswith("__")]
    sizes = Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {folder for folder, size in sizes.items() if size > MAX_MODULES} == {"skyweb/cli"}


def test_the_architecture_page_shows_every_package():
    tree = (ROOT / "docs/internals/architecture.md").read_text().partition("## The tree")[2].split("```")[1]
    packages = {file.parent.name for file in SOURCE if "management" not in file.parts} - {"api"}
    assert packages - set(re.findall(r"(\w+)/", tree)) == set()


def test_every_module_says_what_it_holds():
    assert [file for file in SOURCE if not ast.get_docstring(ast.parse(file.read_text()))] == []


def test_every_path_that_a_comment_or_a_page_names_exists():
    path = re.compile(r"(?<![\w/.-])(?:jobs|pools|users|skyweb|tests|docs|benchmarks)/[\w/-]+\.(?:py|md)\b")
    files = [*SOURCE, *ROOT.glob("docs/**/*.md"), *ROOT.glob("*.md")]
    named = {(file, name) for file in files for name in path.findall(file.read_text())}
    assert [(file, name) for file, name in named if not any((at / name).exists() for at in (ROOT, *file.parents))] == []
