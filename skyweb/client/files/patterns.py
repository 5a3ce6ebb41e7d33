"""Parses ignore files, and matches their patterns one folder at a time, so that each file costs one regex."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from skyweb.client.errors import ClientError
from skyweb.spec.text import decode_text
from skyweb.spec.values import SpecError

MAX_IGNORE_FILE_BYTES = 1024 * 1024
_ANY_FOLDERS = "**"
_SKY_TOKEN = re.compile(r"\*+|\\[#! ]|\[!?\]?[^\]]*\]|.", re.DOTALL)
_GIT_TOKEN = re.compile(r"\*+|\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_CLASSES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"blank": r" \t", "space": r"\s", "xdigit": "0-9A-Fa-f", "punct": r"!-/:-@\[-`{-~"}


@dataclass(frozen=True, eq=False)
class Line:
    """One line of an ignore file."""

    file: Path
    number: int
    text: str

    @functools.cached_property
    def negates(self) -> bool:
        return self.text.startswith("!")

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: `{self.text}`"


@dataclass(frozen=True, eq=False)
class Rule(Line):
    # For each component of a path, `**` or a regex. The regex matches the name spelled backwards, because most patterns
    # end in fixed text, and so fail at the first character.
    parts: tuple[str, ...]


def read_skyignore(file: Path, stars_match_dots: bool = False) -> list[Rule]:
    """Reads shell globs. Only a leading `/` anchors one, and a wildcard does not match a leading dot."""
    lines = [(number, line.strip()) for number, line in _lines(file)]
    last_negation = max((number for number, text in lines if text.startswith("!")), default=0)
    rules = []
    for number, text in lines:
        pattern = text.removeprefix("!")
        globs = [part for part in pattern.split("/") if part not in ("", ".")]
        if text.startswith("#") or not globs:
            continue
        parts = [_ANY_FOLDERS] * (not pattern.startswith("/"))
        parts += [_translate(glob, _SKY_TOKEN, stars_match_dots or glob.startswith(".")) for glob in globs]
        # `data/**` matches the folder itself. As in git, it must not if a line is to bring back something in it.
        if globs[-1] == _ANY_FOLDERS and (number <= last_negation or set(parts) == {_ANY_FOLDERS}):
            parts.append(".*")
        while parts[-1] == _ANY_FOLDERS:
            parts.pop()
        rules.append(_checked(Rule(file, number, text, tuple(parts))))
    return rules


def read_gitignore(file: Path) -> list[Rule]:
    rules = []
    for number, line in _lines(file):
        text = re.sub(r"(\\.)| +$", r"\1", line)
        pattern = text.removeprefix("!").removesuffix("/")
        if text.startswith("#") or not pattern:
            continue
        parts = [_ANY_FOLDERS] * ("/" not in pattern)
        parts += [_translate(glob, _GIT_TOKEN, True) for glob in pattern.removeprefix("/").split("/")]
        parts += [".*"] * (parts[-1] == _ANY_FOLDERS)
        rules.append(_checked(Rule(file, number, text, tuple(parts))))
    return rules


class Matcher:
    """The rules that can still match in one folder, each with the number of its parts that the folder's path used."""

    def __init__(self, steps: Iterable[tuple[Rule, int]] = ()) -> None:
        # A step at `**` also stands for the step after it. Later rules come first, since the last match decides.
        self.steps = tuple(dict.fromkeys(one for step in steps for one in _with_following(*step)))
        self._unfinished = [(rule, at) for rule, at in self.steps if at < len(rule.parts) - 1]
        self._children: dict[frozenset[str], Matcher] = {}
        parts = {rule.parts[at] for rule, at in self._unfinished} - {_ANY_FOLDERS}
        self._folder_regexes = [re.compile(part, re.DOTALL) for part in parts]
        self._regexes = [self._compile(is_folder) for is_folder in (False, True)]

    def with_rules(self, rules: list[Rule]) -> "Matcher":
        """Adds the rules of an ignore file in this folder, which override all others."""
        return Matcher([*((rule, 0) for rule in reversed(rules)), *self.steps])

    def match(self, name: str, is_folder: bool) -> Rule | None:
        """Returns the last rule that matches a child of this folder."""
        regex, rules = self._regexes[is_folder]
        found = regex.fullmatch((name if name.isascii() else _normalized(name))[::-1])
        return rules[found.lastindex or 0] if found else None

    def enter(self, name: str) -> "Matcher":
        backwards = _normalized(name)[::-1]
        matched = frozenset(regex.pattern for regex in self._folder_regexes if regex.fullmatch(backwards))
        if matched not in self._children:
            steps = [(rule, at, rule.parts[at]) for rule, at in self._unfinished]
            alive = (
                (rule, at + (part in matched)) for rule, at, part in steps if part in matched or part == _ANY_FOLDERS
            )
            self._children[matched] = _matcher(tuple(dict.fromkeys(alive)))
        return self._children[matched]

    def _compile(self, is_folder: bool) -> tuple[re.Pattern[str], dict[int, Rule]]:
        rules = [rule for rule, at in self.steps if at == len(rule.parts) - 1 and (is_folder or rule.text[-1] != "/")]
        regexes = [rule.parts[-1] + r"\Z()" for rule in rules]
        return re.compile("|".join(regexes) or "(?!)", re.DOTALL), dict(enumerate(rules, 1))


@functools.lru_cache(1024)
def _matcher(steps: tuple[tuple[Rule, int], ...]) -> Matcher:
    """Most folders have the same steps, and so share a matcher."""
    return Matcher(steps)


def _with_following(rule: Rule, at: int) -> list[tuple[Rule, int]]:
    return [(rule, at), *(_with_following(rule, at + 1) if rule.parts[at] == _ANY_FOLDERS else ())]


def _lines(file: Path) -> Iterable[tuple[int, str]]:
    if file.stat().st_size > MAX_IGNORE_FILE_BYTES:
        raise ClientError(f"{file} is larger than the limit of {MAX_IGNORE_FILE_BYTES:,} bytes.")
    try:
        return enumerate(_normalized(decode_text(file.read_bytes(), str(file))).split("\n"), 1)
    except SpecError as error:
        raise ClientError(str(error)) from None


def _normalized(text: str) -> str:
    """Makes names that look alike equal. macOS splits accented letters, and the ASCII locale escapes their bytes."""
    return unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="surrogateescape"))


def _checked(rule: Rule) -> Rule:
    try:
        for part in rule.parts:
            if "[" in part:
                re.compile(part)
    except re.error as error:
        raise ClientError(f"{rule} is not a valid pattern: {error.msg}.") from None
    return rule


def _translate(glob: str, tokens: re.Pattern[str], matches_dotfiles: bool) -> str:
    if glob == _ANY_FOLDERS:
        return glob
    pieces = [_translate_token(token, tokens is _GIT_TOKEN) for token in tokens.findall(glob)]
    return "".join(reversed(pieces)) + r"(?<!\.)" * (not matches_dotfiles)


def _translate_token(token: str, is_git: bool) -> str:
    if token.startswith("*"):
        return ".*"
    if token == "?":
        return "."
    if len(token) <= 2:
        return re.escape(token[1] if len(token) == 2 and token[0] == "\\" else token)
    is_negated = token[1] in ("!^" if is_git else "!")
    members = re.findall(r"\[:\w+:\]|\\.|." if is_git else ".", token[1 + is_negated : -1], re.DOTALL)
    escaped = (_CLASSES.get(one[2:-2]) or ("-" if one == "-" else re.escape(one[-1])) for one in members)
    return f"[{'^' * is_negated}{''.join(escaped)}]"
