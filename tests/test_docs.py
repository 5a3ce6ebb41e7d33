"""The docs agree with the source, and with each other."""

import re
import subprocess
import sys
from pathlib import Path

from skyweb.base.config.signin_settings import Oidc
from users import server_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
SOURCE = [file for package in ("skyweb", "jobs", "pools", "users") for file in ROOT.glob(f"{package}/**/*.py")]
# skyweb sets these itself, for jobs or for its own processes.
NOT_SETTINGS = {
    f"SKYWEB_{name}"
    for name in (
        "ABILITIES",
        "AGENT_UPDATED_AT",
        "ATTEMPT",
        "CREATE",
        "HOSTS_FILE",
        "MACHINE",
        "OUTPUT",
        "PROCESS_MARKER",
        "START",
        "UP_STATE",
        "VENV",
        "WORKER_SETTINGS",
    )
}
PRINT_WHAT_SETTINGS_READ = """
import os
read = type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: print(name) or read(self, name)
import skyweb.settings
"""


def variables(text):
    return set(re.findall(r"\bSKYWEB_[A-Z0-9_]*[A-Z0-9]\b", text))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def test_the_table_of_settings_has_those_that_the_source_reads_and_no_other(settings, tmp_path):
    quoted = " ".join(name for file in SOURCE for name in re.findall(r'"SKYWEB_\w+"', file.read_text()))
    # Some names are put together from parts, so the source's text does not show them.
    command = [sys.executable, "-c", PRINT_WHAT_SETTINGS_READ]
    asked_for = subprocess.check_output(command, env={"SKYWEB_HOME": str(tmp_path)}, cwd=ROOT, text=True)
    settings.OIDC = Oidc("", "", "", (), frozenset(), frozenset(), "")
    shown = " ".join(server_settings.effective()["Sign-in"])
    table = (ROOT / "docs/reference/settings.md").read_text()
    documented = variables(" ".join(re.findall(r"(?m)^\|[^|]*", table)))
    assert documented == variables(f"{quoted} {asked_for} {shown}") - NOT_SETTINGS
    assert variables((ROOT / "deploy/skyweb.env").read_text()) <= documented


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not (target := page.parent / (path or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_or_the_index_leads_to_every_page():
    linked = {page.parent / path for page in (ROOT / "README.md", ROOT / "docs/README.md") for path, _ in links(page)}
    assert set(PAGES[1:]) - linked == set()


def test_each_example_is_named_by_a_test_that_runs_examples():
    """A task file by a test, and any other file by a neighbour."""
    tests = [text for file in ROOT.glob("tests/**/test_*.py") if "examples" in (text := file.read_text())]
    for file in ROOT.glob("examples/**/*.yaml"):
        assert any(file.parent.name in text and re.search(rf'"{file.stem}(\.yaml)?"', text) for text in tests), file
        if file.parent != ROOT / "examples":
            named = " ".join(one.read_text() for one in file.parent.glob("*.yaml"))
            assert [one for one in file.parent.glob("[!.]*.*") if one.suffix != ".yaml" and one.name not in named] == []
