"""Finds whether a script plainly calls sudo or apt, so that it is of no use to run it on a worker without them.

Every doubt counts as no call, since a call can get a launch refused. The server uses this too.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

SUDO, APT = "sudo", "apt"
_TOKEN = re.compile(
    r"""(?P<skipped>[ \t]+ | \\\n | \#[^\n]*)
      | (?<!<)<<-?[ \t]*\\?['"]?(?P<heredoc>[\w.-]+)['"]?
      | (?P<operator>&& | \|\|? | [;&\n()])
      | (?P<word>(?: [<>]& | &> | <<< | \\. | '[^']*' | "(?:[^"\\]|\\.)*" | `[^`]*` | <(?!<) | [^\s;&|()<'"`\\] )+)
    """,
    re.VERBOSE | re.DOTALL,
)
_REDEFINED = re.compile(r"\b(?:alias +sudo=|function +sudo\b|sudo *\(\))")
_ASSIGNMENT = re.compile(r"\w+=")
_OPENERS, _CLOSERS = {"if", "case", "for", "while", "until", "{"}, {"fi", "esac", "done", "}"}
_KEYWORDS = {"then", "else", "elif", "do", "!", *_OPENERS, *_CLOSERS}
# A command that follows `&&` counts only after one of these, which no script uses as a test.
_STEPS = {"sudo", "apt", "apt-get", "cd", "echo", "export", "mkdir", "git", "make", "pip", "curl", "wget", "tar"}
_APT_CHANGES = {"install", "update", "upgrade", "dist-upgrade", "remove", "purge", "build-dep"}


def plainly_needed(script: str) -> frozenset[str]:
    """Returns those of SUDO and APT that the script cannot do without."""
    return _abilities(script) if "sudo" in script or "apt" in script else frozenset()


@lru_cache(maxsize=16)
def _abilities(script: str) -> frozenset[str]:
    found = set()
    for words in () if _REDEFINED.search(script) else _plain_commands(script):
        program = next((word for word in words if word != "sudo" and word[0] != "-" and "=" not in word), "")
        if program in ("apt", "apt-get") and _APT_CHANGES.intersection(words):
            found |= {APT, SUDO}
        elif words[0] == "sudo" and program not in ("shutdown", "poweroff", "halt"):
            found.add(SUDO)
    return frozenset(found)


def _plain_commands(script: str) -> Iterator[list[str]]:
    """Yields the commands that are outside every condition, loop, function and subshell, and that no `||` excuses."""
    blocks = parentheses = 0
    words, chain, is_guarded, previous = list[str](), list[list[str]](), False, ""
    for token, is_operator in _tokens(script):
        if token == "\n" and previous in ("&&", "||", "|"):
            continue
        previous = token
        if not is_operator:
            if token in _KEYWORDS and (not words or words[0] == "function"):
                blocks, is_guarded = blocks + (token in _OPENERS) - (token in _CLOSERS), True
            elif words or not _ASSIGNMENT.match(token):
                words.append(token)
            continue
        if words[:1] == ["exit"] and words[1:] in ([], ["0"]):
            return  # The script may succeed here, without the rest.
        if words and not (blocks or parentheses or is_guarded):
            chain.append(words)
            is_guarded = token == "&&" and words[0] not in _STEPS
        # A pattern in a `case` ends with a parenthesis that was never opened.
        words, parentheses = [], max(0, parentheses + (token == "(") - (token == ")"))
        if token in ("||", "&"):
            chain, is_guarded = [], True
        if token in (";", "\n", "&") and not (blocks or parentheses):
            yield from chain
            chain, is_guarded = [], False


def _tokens(script: str) -> Iterator[tuple[str, bool]]:
    """Yields each word or operator, and whether it is an operator. It stops at anything that it cannot read."""
    position, heredocs, script = 0, list[str](), script + "\n"
    while match := _TOKEN.match(script, position):
        position = match.end()
        if match["heredoc"]:
            heredocs.append(match["heredoc"])
        elif not match["skipped"]:
            yield match[0], bool(match["operator"])
        while match[0] == "\n" and heredocs:
            end = re.compile(rf"(?m)^\t*{re.escape(heredocs.pop(0))}\n").search(script, position)
            position = end.end() if end else len(script)
