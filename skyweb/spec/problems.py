"""Gathers what is wrong with a file, so that one reading finds it all."""

from collections.abc import Iterable
from difflib import get_close_matches

from skyweb.spec.limits import MAX_EXPANDED_CHARACTERS
from skyweb.spec.unsupported import EFFECTS, REFUSE
from skyweb.spec.values import Problem, SpecError
from skyweb.spec.yaml_tree import Node

LONGEST_QUOTE = 140


class Report:
    def __init__(self) -> None:
        # Ordered sets: a flag or a default has the same problem in each task or alternative.
        self.errors: dict[Problem, None] = {}
        self.warnings: dict[Problem, None] = {}
        self.unsupported: dict[Problem, None] = {}
        self._expanded = 0

    def error(self, node: Node, message: str) -> None:
        self.errors[node.problem(message)] = None

    def warn(self, node: Node, message: str) -> None:
        self.warnings[node.problem(message)] = None

    def expands(self, node: Node, characters: int) -> None:
        """Counts what defaults and variables make of the file, and ends the reading before that fills the memory."""
        self._expanded += characters
        if self._expanded > MAX_EXPANDED_CHARACTERS:
            limit = f"{MAX_EXPANDED_CHARACTERS:,} characters"
            message = f"with defaults and variables filled in, resources and paths come to over {limit}; shorten them"
            raise SpecError(Problem(message, node.file, node.line, node.column))

    def uses(self, feature: str, node: Node) -> None:
        if feature in EFFECTS:
            level, message = EFFECTS[feature]
            (self.unsupported if level == REFUSE else self.warnings)[node.problem(message)] = None

    def uses_keys(self, section: str, mapping: Node) -> None:
        for key, node in mapping.entries.items():
            if node.value:  # `use_spot: false` and `volumes: {}` ask for nothing.
                self.uses(f"{section}.{key}", node)


def quote(text: str) -> str:
    """Whole and unescaped or not at all, so that a secret in it can still be found and replaced."""
    return f"`{text}`" if text.isprintable() and 0 < len(text) <= LONGEST_QUOTE else "this"


def suggest(word: str, choices: Iterable[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word[:LONGEST_QUOTE].lower(), by_lower, n=1):
        return f"did you mean `{by_lower[close[0]]}`?"
    return "use one of " + ", ".join(choice for choice in by_lower.values() if not choice.startswith("_"))
