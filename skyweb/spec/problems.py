"""Collects a file's errors and warnings, so that one parse reports all of them."""

from collections.abc import Iterable
from difflib import get_close_matches

from skyweb.spec.limits import MAX_EXPANDED_CHARACTERS
from skyweb.spec.unsupported import REFUSE, UNSUPPORTED
from skyweb.spec.values import Problem, SpecError
from skyweb.spec.yaml_tree import Node

MAX_QUOTE_LENGTH = 140


class Problems:
    def __init__(self) -> None:
        # These dicts serve as ordered sets. They drop duplicates, because a bad flag or default is reported again for
        # each task or alternative.
        self.errors: dict[Problem, None] = {}
        self.warnings: dict[Problem, None] = {}
        self.unsupported: dict[Problem, None] = {}
        self._expanded = 0

    def error(self, node: Node, message: str) -> None:
        self.errors[node.problem(message)] = None

    def warn(self, node: Node, message: str) -> None:
        self.warnings[node.problem(message)] = None

    def count_expansion(self, node: Node, characters: int) -> None:
        """Adds up the characters produced by filling in defaults and variables.

        Raises SpecError once the total exceeds MAX_EXPANDED_CHARACTERS, so that a small file cannot exhaust memory.
        """
        self._expanded += characters
        if self._expanded > MAX_EXPANDED_CHARACTERS:
            limit = f"{MAX_EXPANDED_CHARACTERS:,} characters"
            message = f"with defaults and variables filled in, resources and paths come to over {limit}; shorten them"
            raise SpecError(Problem(message, node.file, node.line, node.column))

    def check_support(self, feature: str, node: Node) -> None:
        """If UNSUPPORTED lists the feature, records its warning or refusal at `node`."""
        if feature in UNSUPPORTED:
            level, message = UNSUPPORTED[feature]
            (self.unsupported if level == REFUSE else self.warnings)[node.problem(message, feature)] = None

    def check_keys_support(self, section: str, mapping: Node) -> None:
        for key, node in mapping.entries.items():
            if node.value:  # A false or empty value, as in `use_spot: false`, does not use the feature.
                self.check_support(f"{section}.{key}", node)


def quote(text: str) -> str:
    """Quotes `text` for a message, or returns "this" if it is long or unprintable.

    The text is never truncated or escaped, because `Redactor` could then not find a secret in it.
    """
    return f"`{text}`" if is_quotable(text) else "this"


def is_quotable(text: str) -> bool:
    return text.isprintable() and 0 < len(text) <= MAX_QUOTE_LENGTH


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a misspelled word: the closest choice, or else the list of choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word[:MAX_QUOTE_LENGTH].lower(), by_lower, n=1):
        return f"did you mean `{by_lower[close[0]]}`?"
    return "use one of " + ", ".join(choice for choice in by_lower.values() if not choice.startswith("_"))
