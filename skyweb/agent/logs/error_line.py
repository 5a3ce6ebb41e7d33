"""Picks the line of a failed script's output that best says why it failed."""

import enum
import re
from collections.abc import Iterator

from skyweb.protocol import MAX_ERROR_LINE

MAX_LINES = 1000
MAX_READ = 1000  # The most characters of a line that are looked at.


class Kind(enum.IntEnum):
    """What a line looks like. A higher kind says more about a failure."""

    NOISE = 0
    INDENTED = 1
    ORDINARY = 2
    CONSEQUENCE = 3  # It reports that something else failed, which may have said why further up.
    COMPLAINT = 4  # It has a word such as "cannot".
    ERROR = 5


# By the best kind found so far: past how many ordinary lines the search for a better one goes. The script went on for
# a while after an error that is further up, so that error is unlikely to be the cause.
_REACH = {Kind.CONSEQUENCE: 200, Kind.COMPLAINT: 5}
_USUAL_REACH, _REACH_FOR_COMPLAINT = 20, 3

_NOTICE = re.compile(r"\[skyweb: .*")
_RANK = re.compile(r"(?:\[(?:rank|default)\d+\]: ?)*")
_PREAMBLE = re.compile(
    r"^(?:[EF]\d{4} [\d:.]+ +\d+ \S+\] |\[?\d{4}-\d\d-\d\d[ T][\d:.,]+Z?\]?[ |-]+"  # A logger's time.
    r"|/\S*/(?=\w+\.sh: )|\| +|╰─▶ |traceback : )"  # The folder of a script that bash names, and decoration.
)
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
# Python prints these before the traceback of an exception that did not end the program.
_NOT_FATAL = {
    **dict.fromkeys(("Exception ignored", "Error in atexit", "--- Logging error"), Kind.NOISE),
    "Exception in thread": Kind.CONSEQUENCE,
}
_PATTERNS = {  # The first that matches decides.
    re.compile(
        r"^\W*$|^\W{0,3}(?i:warn|deprecation|notice\]|note:|hint:)|\bWARN(?:ING)?\b|\wWarning: |^\[?W\d{3,4} "
        r"|^wandb: (?!ERROR)|\d%\||\d(?:it/s|s/it)\b|^\++ "  # Progress bars, and the trace of `set -x`.
        r"|^During handling of the|^The above exception was|^Exception (?:ignored|in thread)|^Error in atexit"
        r"|ChildFailedError|^\S+ FAILED$|^Failures:$|^Root Cause \(|^\[\d+\]:$|^error_file:|^traceback : (?!Signal)"
        r"|^exitcode +:|\(SIGTERM\) received by|^For more information, try"
    ): Kind.NOISE,
    re.compile(
        r"CalledProcessError|returned non-zero exit status|^error: command .* failed|^make(?:\[\d+\])?: \*\*\* \["
        r"|failed \(exitcode: |by a remote worker|gloo.*Connection (?:closed|reset) by peer|ncclRemoteError"
        r"|subprocess-exited-with-error|metadata-generation-failed|did not run successfully|See above for"
        r"|Encountered error while generating|Failed (?:building wheel|to build)|Could not build wheels"
        r"|failed-wheel-build|finished with status 'error'"
    ): Kind.CONSEQUENCE,
    re.compile(
        r"^(?:[|E] +)?[\w.]*(?:Error|Exception)(?::|$)|\b(?:ERROR|FATAL|CRITICAL)\b"
        r"|(?:^|: )(?i:(?:fatal )?error|fatal): "
        r"|^E: |^panic: |^what\(\): |^╰─▶ |^curl: \(\d+\)|\(SIG[A-Z]+\) received by|(?i:out of memory)"
        r"|: (?:command not found|unbound variable|syntax error)|: \d+: \S+: not found$"
        r"|: line \d+: +\d+ (?:Segmentation fault|Aborted|Killed|Bus error|Illegal instruction|Floating point)"
    ): Kind.ERROR,
    re.compile(
        r"(?i)(?<!\b0 )(?<!\bno )\b(?:error|fail(?:ed|ure)|cannot|can't|could not|couldn't|unable to|no such|not found"
        r"|denied|refused|timed out|invalid|no space left|segmentation fault|aborted|killed)\b(?![=_]|: 0\b| rate)"
    ): Kind.COMPLAINT,
}


def find(output: str, was_killed: bool = False) -> str:
    """Returns the last error line of plain, masked output, or "".

    If no line looks like an error, it is the last ordinary one, since a script's own message can have any wording. A
    script that `was_killed` by a signal had no chance to leave such a message.
    """
    best, chosen, ordinary = Kind.NOISE, "", 0
    for line, kind in reversed(list(_lines(output))):
        kind = _kind_of(line) if kind is None else kind
        if kind == Kind.COMPLAINT and ordinary > _REACH_FOR_COMPLAINT:
            kind = Kind.ORDINARY
        if kind > best:
            best, chosen = kind, line.lstrip()
        ordinary += kind == Kind.ORDINARY
        if best == Kind.ERROR or ordinary > _REACH.get(best, _USUAL_REACH):
            break
    if was_killed and best <= Kind.ORDINARY:
        return ""
    chosen = " ".join("".join(one if one.isprintable() else " " for one in _PREAMBLE.sub("", chosen)).split())
    return chosen if len(chosen) <= MAX_ERROR_LINE else chosen[: MAX_ERROR_LINE - 3] + "..."


def _lines(output: str) -> Iterator[tuple[str, Kind | None]]:
    """Yields the lines, except for the frames of Python's tracebacks. An exception comes with its kind."""
    # By the rank that prints it: an open traceback's indent, and the kind that its exception has at most.
    tracebacks: dict[str, tuple[int, Kind]] = {}
    previous = unfinished = ""
    for whole in output.split("\n")[-MAX_LINES:]:
        whole = _NOTICE.sub("", whole[:MAX_READ])
        rank = found[0] if (found := _RANK.match(whole)) else ""
        if not (line := whole[len(rank) :].strip()):
            continue
        indent = whole.index(line[0], len(rank)) - len(rank)
        opened = tracebacks.get(rank)
        if line.endswith(_TRACEBACK) and line[0] not in "+|":  # An exception group's lines are known by their text.
            kinds = (kind for start, kind in _NOT_FATAL.items() if previous.startswith(start))
            tracebacks[rank] = indent, next(kinds, Kind.ERROR)
        elif unfinished:
            yield f"{unfinished} {line}", Kind.ERROR
        elif opened and indent <= opened[0] and _EXCEPTION.match(line):
            del tracebacks[rank]
            kind = opened[1]
            if "ChildFailedError" in line or _kind_of(line) == Kind.CONSEQUENCE:
                kind = min(kind, _kind_of(line))
            yield line, kind
            if kind == Kind.ERROR and line.endswith(":"):  # Its message starts on the next line.
                previous = unfinished = line
                continue
        elif not (indent and (opened or "Warning: " in previous)):  # Python prints the source line of a warning.
            yield " " * bool(indent) + line, None
        previous, unfinished = line, ""


def _kind_of(line: str) -> Kind:
    kinds = (kind for pattern, kind in _PATTERNS.items() if pattern.search(line.lstrip()))
    return next(kinds, Kind.INDENTED if line[0] == " " else Kind.ORDINARY)
