"""Task and env files in the encodings, line ends and spacing that editors save."""

import re

import pytest
import yaml

from skyweb.spec import SpecError, decode_text, parse, read_env_file

TASK = "name: a\nenvs:\n  WORD: café\nrun: |\n  echo one \\\n    two\n"
ENV = "# Settings\nA=café\nexport B='two\nlines'\n\nC=${A}/${HOME} # note\n"
SAVED = {
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16")},
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf converted twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "trailing spaces": lambda text: re.sub("(?<![\\\\|])(?<! two)\n", " \t\n", text).encode(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


@pytest.mark.parametrize("way", SAVED)
def test_files_read_the_same_however_they_were_saved(way):
    assert parse(SAVED[way](TASK)) == parse(TASK)
    assert read_env_file(SAVED[way](ENV), ".env") == {"A": "café", "B": "two\nlines", "C": "café/${HOME}"}


PATCH = "  patch <<'END'  \n   context\t\n   \n  \t\n  +added \n  END\n  echo '\u2028  é'  "


@pytest.mark.parametrize("header", ["|", "|+", ">", "|2-", "&script | # note"])
@pytest.mark.parametrize("rest", ["", "\n", "\n    \n\n", "\n   \n# Note. \nsetup: |\n  a \n  b \n"])
def test_a_script_keeps_its_spaces(header, rest):
    source = f"envs: {{A: é}} \nrun: {header}\n{PATCH}{rest}"
    task, plain = parse(source.replace("\n", "\r\n").encode()).spec.tasks[0], yaml.safe_load(source)
    assert (task.run, task.setup) == (plain["run"], plain.get("setup", ""))


def test_blank_lines_that_yaml_would_refuse_are_read_as_empty_and_the_script_keeps_the_rest():
    task = parse("name: a\n\t\nrun: | \t\n      \n  one \n\t\n  two\n \t\nsetup: x\t\n").spec.tasks[0]
    assert (task.run, task.setup) == ("\none \n\ntwo\n", "x")


def test_a_space_after_a_backslash_is_kept_with_a_warning():
    parsed = parse("run: |\n  echo one \\ \n    two\n")
    assert parsed.spec.tasks[0].run == "echo one \\ \n  two\n"
    assert "remove the space" in str(*parsed.warnings)


@pytest.mark.parametrize("layout", ["---\n{}", "{}---\n", "{}...\n", "---\n# Nothing.\n---\n{}---\n---\n"])
def test_stray_document_marks_change_nothing(layout):
    assert parse(layout.format(TASK)).spec == parse(TASK).spec


def test_another_encoding_is_refused_at_its_line():
    with pytest.raises(SpecError, match=r"a\.yaml:3: .* save the file as UTF-8"):
        decode_text(TASK.encode("cp1252"), "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["A=cafe\n", "A=café\n"])
@pytest.mark.parametrize("read", [parse, read_env_file])
def test_utf16_without_a_mark_and_utf32_are_refused(read, text, encoding):
    with pytest.raises(SpecError, match=r"^saved:1: .*byte-order mark.*; save the file as UTF-8$"):
        read(text.encode(encoding), "saved")


def test_a_no_break_space_is_named_even_when_yaml_fails_on_a_later_line():
    with pytest.raises(SpecError, match="no-break spaces"):
        parse("name:\xa0a\n# Note.\nrun: x\n")


def test_bad_env_lines_are_numbered_and_not_quoted():
    with pytest.raises(SpecError) as caught:
        read_env_file(b"A=1\n\nB marker\nmarker\n1C=marker\nE='marker\n", ".env")
    assert [problem.line for problem in caught.value.problems] == [3, 4, 5, 6]
    assert "marker" not in str(caught.value)


def test_an_env_file_has_defaults():
    lines = "A=big EMPTY= MODEL=${A:-small} RATE=${B:-0.1} C=${EMPTY:-c} D=${EMPTY-d} E=${B:-${A}/e} F=${OWN:-f}${OWN}"
    found = read_env_file(lines.replace(" ", "\n").encode(), ".env", {"OWN": "shell", "A": "shell"})
    assert list(found.values())[2:] == ["big", "0.1", "c", "", "big/e", "shell${OWN}"]


def test_a_path_without_the_systems_folders_gets_a_warning():
    def warnings(path):
        return str(parse(f"run: ls\nenvs: {{PATH: '{path}'}}").warnings)

    assert "add :$PATH" in warnings("/x/bin")
    assert not any("PATH" in warnings(path) for path in ("/x:$PATH", "${PATH}:/x", "/x:/usr/bin"))


def test_an_env_file_cannot_expand_without_limit():
    with pytest.raises(SpecError, match="come to over"):
        read_env_file(b"A=xx\n" + b"A=${A}${A}\n" * 60, ".env")
