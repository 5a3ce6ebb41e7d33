"""Replaces secret values with REDACTED in error messages, and in the copy of the file that is stored and shown."""

import re
from collections.abc import Iterator
from dataclasses import replace

import yaml

from skyweb.spec.keys import FORMAT_KEYS
from skyweb.spec.limits import MAX_SECRET_LINES
from skyweb.spec.values import REDACTED, Problem, SpecError
from skyweb.spec.yaml_tree import Loader, Node

# A secret with fewer characters is redacted where the `secrets` key gives it, but not elsewhere in the task file.
MIN_REDACTED_LENGTH = 4
MIN_DISTINCTIVE_LENGTH = 8  # Text with at least this many characters is unlikely to match a secret by chance.


class Redactor:
    """Redacts every secret value of a submission, even one that a flag or a repeated YAML key has overridden."""

    def __init__(self, documents: list[Node], given: dict[str, str], file: str) -> None:
        declared = [node for document in documents for node in _declared_secrets(document)]
        self.spans = {node.span for node in declared if node.span}
        values = {text.strip() for node in declared for text in (node.text, str(node.value))}
        values |= {str(value).strip() for value in given.values()}
        # A multi-line value is indented in the file and would not match whole, so search for each line too.
        values |= {
            line
            for value in values
            for line in map(str.strip, value.split("\n"))
            if len(line) >= MIN_DISTINCTIVE_LENGTH
        }
        if len(values) > MAX_SECRET_LINES:
            raise SpecError(Problem(f"the secrets have over {MAX_SECRET_LINES:,} lines in all; store them", file))
        self.values = sorted(
            (v for v in values - {REDACTED} if len(v) >= MIN_REDACTED_LENGTH), key=lambda v: (-len(v), v)
        )
        self._contains_cache: dict[str, bool] = {}
        # The `sky` client puts a copy of the whole file in `_user_specified_yaml`, including its secrets.
        self.spans |= {span for document in documents if (span := document["_user_specified_yaml"].span)}

    def contains_secret(self, node: Node) -> bool:
        """Whether the node is a YAML alias of a secret, or contains a secret of at least MIN_DISTINCTIVE_LENGTH."""
        text = str(node.plain())
        if text not in self._contains_cache:  # Cached, because a flag's value is checked again for each task.
            self._contains_cache[text] = any(
                value in text for value in self.values if len(value) >= MIN_DISTINCTIVE_LENGTH
            )
        return node.span in self.spans or self._contains_cache[text]

    def redact(self, text: str) -> str:
        for value in self.values:
            # Use NUL as a placeholder, so that a later secret cannot match inside the word REDACTED.
            text = text.replace(value, "\0")
        return text.replace("\0", REDACTED)

    def redact_problem(self, problem: Problem) -> Problem:
        return replace(problem, message=self.redact(problem.message), field=self.redact(problem.field))

    def shown_yaml(self, loader: Loader) -> str:
        """The file's text with secrets redacted, one scalar or comment at a time so that the YAML stays valid."""
        if not self.values and not self.spans:
            return loader.text
        parts, position = [], 0
        for node in loader.scalars:
            start, end = node.span or (position, position)
            parts += [self._comments(loader.text[position:start]), self._scalar(node, loader.text[start:end])]
            position = end
        return "".join([*parts, self._comments(loader.text[position:])])

    def _comments(self, between: str) -> str:
        return re.sub("#(.*)", lambda comment: "#" + self.redact(comment[1]), between)

    def _scalar(self, node: Node, written: str) -> str:
        anchor_and_tag = re.match(r"(?:[&!]\S*\s*(?:#.*\s*)*)*", written)
        head = anchor_and_tag[0] if anchor_and_tag else ""
        body = written[len(head) :].rstrip()
        tail = written[len(head) + len(body) :]
        hidden = self.redact(node.text)
        if node.span in self.spans and node.text:
            body = REDACTED
        elif node.text in FORMAT_KEYS:
            pass
        elif hidden != node.text and not self._replaceable(node.text, body):
            body = yaml.safe_dump(hidden, default_style='"', width=float("inf"), allow_unicode=True).rstrip()
        # The `|` or `>` line that starts a block scalar may have a comment, which may hold a secret.
        elif hidden != node.text or body.startswith(("|", ">")):
            body = self.redact(body)
        return self._comments(head) + body + tail

    def _replaceable(self, text: str, body: str) -> bool:
        """Whether a plain search and replace in `body`, a scalar's YAML source, would safely remove every secret.

        `text` is the parsed scalar. Quotes, escapes and line breaks can make a secret look different in the source.
        """
        quoted = body.startswith(("'", '"'))
        return all(
            body.count(value) == text.count(value) and not (quoted and re.search(r"""['"\\]""", value))
            for value in self.values
            if value in text or value in body
        )


def _declared_secrets(document: Node) -> Iterator[Node]:
    hidden = [node for node in document.shadowed if node.key and node.key.text == "secrets"]
    for section in (document["secrets"], *hidden):
        for node in (*section.entries.values(), *section.shadowed):
            if node.span and node.value is not None:
                yield node
