"""The kinds of value that a key can take. A rule both reads a value and describes it as JSON Schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from skyweb.spec.limits import MAX_NUMBER, MAX_PROBLEMS, MAX_VALUES
from skyweb.spec.problems import Report, quote, suggest
from skyweb.spec.quantities import invalid
from skyweb.spec.text import unfit_text
from skyweb.spec.values import SpecError
from skyweb.spec.yaml_tree import Node


@dataclass(frozen=True)
class Rule:
    read: Callable[[Node, Report], Any]  # Raises SpecError for a bad value.
    schema: dict[str, Any]

    def check(self, node: Node, report: Report) -> Node:
        """The node with its value converted. A bad value is reported and becomes None."""
        try:
            if reason := unfit_text(node.text):
                raise invalid(reason)
            return replace(node, value=self.read(node, report))
        except SpecError as error:
            report.error(node, str(error))
            return replace(node, value=None)


ANYTHING = Rule(lambda node, report: node.value, {})
BOOLEAN = Rule(lambda node, report: _expect(node, bool, "true or false, without quotes"), {"type": "boolean"})


def text(pattern: str = "", expected: str = "", longest: int | None = None) -> Rule:
    def read(node: Node, report: Report) -> str:
        if node.text and not isinstance(node.value, str):
            raise invalid(f"must be text; put {quote(node.text)} in quotes")
        _expect(node, str, "text")
        if longest and len(node.value) > longest:
            raise invalid(f"is over {longest:,} characters; shorten it")
        if pattern and not re.fullmatch(pattern, node.value):
            raise invalid(expected.format(quote(node.value)))
        return str(node.value)

    schema = {"type": "string", "pattern": pattern and f"^(?:{pattern})$", "maxLength": longest}
    return Rule(read, {keyword: value for keyword, value in schema.items() if value})


def integer(lowest: int, highest: int = MAX_NUMBER) -> Rule:
    def read(node: Node, report: Report) -> int:
        if type(node.value) is not int or not lowest <= node.value <= highest:
            unquoted = ", without quotes" if isinstance(node.value, str) and node.value.isdigit() else ""
            raise invalid(f"{quote(node.text)} is not a whole number from {lowest:,} to {highest:,}{unquoted}")
        return node.value

    return Rule(read, {"type": "integer", "minimum": lowest, "maximum": highest})


def choice(*words: str) -> Rule:
    """One of these, in any letter case."""

    def read(node: Node, report: Report) -> str:
        for word in words:
            if word.lower() == node.text.lower():
                return word
        raise invalid(f"{quote(node.text)} is not known; {suggest(node.text, words)}")

    any_case = "|".join(re.sub("[a-z]", lambda m: f"[{m[0]}{m[0].upper()}]", word.lower()) for word in words)
    return Rule(read, {"type": "string", "pattern": f"^(?:{any_case})$", "examples": list(words)})


def word(parse: Callable[[str], Any], pattern: str = ".+", *, zero: bool = False) -> Rule:
    """A number or a short text, read from the way it is written."""

    def read(node: Node, report: Report) -> Any:
        _expect(node, (str, int, float), "a single value")
        value = parse(node.text)
        if value == 0 and not zero:
            raise invalid("must be above 0")
        return value

    bounds = {"minimum" if zero else "exclusiveMinimum": 0, "maximum": MAX_NUMBER}
    return Rule(read, {"type": ["string", "number"], "pattern": f"^(?:{pattern})$", **bounds})


def sequence(item: Rule, fewest: int = 0, most: int = MAX_VALUES) -> Rule:
    def read(node: Node, report: Report) -> list[Node]:
        if not fewest <= len(_expect(node, list, "a list")) <= most:
            raise invalid(f"must list from {fewest} to {most:,} entries")
        return [item.check(replace(each, field=f"{node.field}[{i}]"), report) for i, each in enumerate(node.items)]

    return Rule(read, {"type": "array", "items": item.schema, "minItems": fewest, "maxItems": most})


def several(item: Rule, most: int) -> Rule:
    """A list of words, or one text with commas between them. The value is a tuple."""
    listing = sequence(item, 1, most)

    def read(node: Node, report: Report) -> tuple[str, ...]:
        parts = [replace(node, value=part.strip(), text=part.strip()) for part in node.text.split(",")]
        entries = listing.read(replace(node, value=parts) if node.text else node, report)
        return tuple(dict.fromkeys(entry.value for entry in entries))

    return Rule(read, {"anyOf": [{"type": "string"}, listing.schema]})


def mapping(key: Rule, value: Rule, most: int = MAX_VALUES) -> Rule:
    """Keys that the user chooses."""

    def read(node: Node, report: Report) -> dict[str, Node]:
        if len(_expect(node, dict, "a mapping, with `key: value` on each line")) > most:
            raise invalid(f"has over {most:,} entries; remove some")
        return {
            name: value.check(_entry(node, name), report)
            for name, entry in node.entries.items()
            if key.check(replace(entry.key or entry, value=name, text=name, field=node.field), report).value is not None
        }

    schema = {"propertyNames": key.schema, "additionalProperties": value.schema, "maxProperties": most}
    return Rule(read, {"type": "object", **schema})


def table(keys: dict[str, Rule], hints: dict[str, str] | None = None, others: str = "") -> Rule:
    """Keys that the format fixes, each of which may be null. Any other is refused, or gets `others` as a warning."""

    def read(node: Node, report: Report) -> dict[str, Node]:
        checked = {}
        for name in _expect(node, dict, "a mapping, with `key: value` on each line"):
            entry = _entry(node, name)
            at_key = replace(entry.key or entry, field=entry.field)
            if name in keys:
                checked[name] = entry if entry.value is None else keys[name].check(entry, report)
            elif others:
                report.warn(at_key, others)
            elif len(report.errors) < MAX_PROBLEMS:  # Suggestions are slow.
                report.error(at_key, f"unknown key; {(hints or {}).get(name) or suggest(name, keys)}")
        return checked

    properties = {name: optional(rule).schema for name, rule in keys.items()}
    return Rule(read, {"type": "object", "properties": properties, "additionalProperties": bool(others)})


def either(*rules: Rule) -> Rule:
    """The rule for the value's shape (mapping, list or scalar), or else the first."""

    def read(node: Node, report: Report) -> Any:
        shape = "object" if isinstance(node.value, dict) else "array" if isinstance(node.value, list) else None
        return next((rule for rule in rules if shape and rule.schema.get("type") == shape), rules[0]).read(node, report)

    return Rule(read, {"anyOf": [rule.schema for rule in rules]})


def optional(rule: Rule) -> Rule:
    schema = {"anyOf": [rule.schema, {"type": "null"}]}
    return Rule(lambda node, report: None if node.value is None else rule.read(node, report), schema)


def _entry(parent: Node, name: str) -> Node:
    shown = name if quote(name) != "this" else "?"
    separator = " " if parent.field.startswith("--") else "." if parent.field else ""
    return replace(parent.entries[name], field=parent.field + separator + shown)


def _expect(node: Node, kind: type | tuple[type, ...], expected: str) -> Any:
    if not isinstance(node.value, kind):
        names = {dict: "a mapping", list: "a list", str: "text", bool: "true or false", type(None): "empty"}
        raise invalid(f"must be {expected}, but is {names.get(type(node.value), 'a number')}")
    return node.value
