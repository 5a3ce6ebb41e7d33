"""Keeps secrets' values out of the file that is shown back, and out of messages."""

import re
from collections.abc import Iterator
from dataclasses import replace

import yaml

from skyweb.spec.keys import FORMAT_KEYS
from skyweb.spec.limits import MAX_SECRET_LINES
from skyweb.spec.values import REDACTED, Problem, SpecError
from skyweb.spec.yaml_tree import Loader, Node

SHORTEST = 4  # A shorter value is replaced only where it is declared.
DISTINCTIVE = 8  # Text this long does not match by chance.


class Secrets:
    """Every secret value of a submission, also those that a flag or another key replaces."""

    def __init__(self, documents: list[Node], given: dict[str, str], file: str) -> None:
        declared = [node for document in documents for node in _declared(document)]
        self.spans = {node.span for node in declared if node.span}
        values = {text.strip() for node in declared for text in (node.text, str(node.value))}
        values |= {str(value).strip() for value in given.values()}
        # Indentation changes a value of several lines, so each line is looked for as well.
        values |= {line for value in values for line in map(str.strip, value.split("\n")) if len(line) >= DISTINCTIVE}
        if len(values) > MAX_SECRET_LINES:
            raise SpecError(Problem(f"the secrets have over {MAX_SECRET_LINES:,} lines in all; store them", file))
        self.values = sorted((v for v in values - {REDACTED} if len(v) >= SHORTEST), key=lambda v: (-len(v), v))
        self._holds_one: dict[str, bool] = {}
        # The `sky` client repeats the whole file there, secrets included.
        self.spans |= {span for document in documents if (span := document["_user_specified_yaml"].span)}

    def copied_to(self, node: Node) -> bool:
        """Whether this is an alias of a secret, or plainly holds one."""
        text = str(node.plain())
        if text not in self._holds_one:  # A flag's value is asked about for each task.
            self._holds_one[text] = any(value in text for value in self.values if len(value) >= DISTINCTIVE)
        return node.span in self.spans or self._holds_one[text]

    def hide(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, "\0")  # Two steps, so that no value is found inside the placeholder.
        return text.replace("\0", REDACTED)

    def hide_in(self, problem: Problem) -> Problem:
        return replace(problem, message=self.hide(problem.message), field=self.hide(problem.field))

    def shown_yaml(self, loader: Loader) -> str:
        """Works one scalar or comment at a time, so that no replacement can break the YAML around it."""
        if not self.values and not self.spans:
            return loader.text
        parts, position = [], 0
        for node in loader.scalars:
            start, end = node.span or (position, position)
            parts += [self._comments(loader.text[position:start]), self._scalar(node, loader.text[start:end])]
            position = end
        return "".join([*parts, self._comments(loader.text[position:])])

    def _comments(self, between: str) -> str:
        return re.sub("#(.*)", lambda comment: "#" + self.hide(comment[1]), between)

    def _scalar(self, node: Node, written: str) -> str:
        anchor_and_tag = re.match(r"(?:[&!]\S*\s*(?:#.*\s*)*)*", written)
        head = anchor_and_tag[0] if anchor_and_tag else ""
        body = written[len(head) :].rstrip()
        tail = written[len(head) + len(body) :]
        hidden = self.hide(node.text)
        if node.span in self.spans and node.text:
            body = REDACTED
        elif node.text in FORMAT_KEYS:
            pass
        elif hidden != node.text and not self._replaceable(node.text, body):
            body = yaml.safe_dump(hidden, default_style='"', width=float("inf"), allow_unicode=True).rstrip()
        elif hidden != node.text or body.startswith(("|", ">")):  # A block's first line may have a comment.
            body = self.hide(body)
        return self._comments(head) + body + tail

    def _replaceable(self, text: str, body: str) -> bool:
        """False where quoting, escapes or line breaks make the written form differ from the value."""
        quoted = body.startswith(("'", '"'))
        return all(
            body.count(value) == text.count(value) and not (quoted and re.search(r"""['"\\]""", value))
            for value in self.values
            if value in text or value in body
        )


def _declared(document: Node) -> Iterator[Node]:
    hidden = [node for node in document.shadowed if node.key and node.key.text == "secrets"]
    for section in (document["secrets"], *hidden):
        for node in (*section.entries.values(), *section.shadowed):
            if node.span and node.value is not None:
                yield node
