"""Loads YAML as a tree of `Node`s, each of which knows its line and column.

The tree is built from PyYAML's events, so that size limits apply before aliases are expanded. Error messages here
never quote the file, because its secrets cannot be identified until it has parsed.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import yaml

from skyweb.spec.limits import MAX_DEPTH, MAX_EXPANDED_CHARACTERS, MAX_VALUES
from skyweb.spec.text import read_text
from skyweb.spec.values import Problem, SpecError

TAG = "tag:yaml.org,2002:"
MAX_NUMBER_LENGTH = 100  # A longer scalar stays text, because converting digits to a number takes quadratic time.
TOO_DEEP = f"this is nested more than {MAX_DEPTH} deep; flatten it"
NO_BREAK_SPACE = "replace the no-break spaces, which come from pasting, with ordinary ones"


@dataclass(frozen=True)
class Node:
    """A YAML value with its position in the file. It has nothing to do with the nodes of a job."""

    value: Any  # A scalar, a list of nodes, or a dict of nodes by the key's text.
    text: str = ""  # A scalar as it was written, such as `3.10` when the value is 3.1.
    file: str = ""
    line: int | None = None
    column: int | None = None
    field: str = ""  # The key's path for messages, such as `resources.cpus`, or the name of a flag.
    span: tuple[int, int] | None = None  # A scalar's start and end offsets in the file's text.
    key: "Node | None" = None  # For a value in a mapping, the node of its key.
    # For a mapping, the values that were dropped because their key was already set: by a duplicate key or a `<<` merge.
    # They are kept so that secrets in them can be redacted.
    shadowed: "tuple[Node, ...]" = ()

    @classmethod
    def of(cls, value: Any, field: str) -> "Node":
        """Wraps a value that does not come from a file, such as a flag's."""
        if isinstance(value, dict):
            return cls({str(key): cls.of(item, field) for key, item in value.items()}, field=field)
        if isinstance(value, list):
            return cls([cls.of(item, field) for item in value], field=field)
        huge = isinstance(value, int) and value.bit_length() > 64
        return cls(value, "a huge number" if huge else str(value), field=field)

    @property
    def is_number(self) -> bool:
        return type(self.value) in (int, float)

    @property
    def entries(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> "list[Node]":
        return self.value if isinstance(self.value, list) else []

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> "Node":
        """For a missing key, returns an empty node with this node's position, so that lookups can be chained."""
        return self.entries.get(key) or replace(self, value=None, text="", span=None, shadowed=())

    def get(self, key: str, default: Any = None) -> Any:
        value = self[key].value
        return default if value is None else value

    def updated(self, entries: "dict[str, Node]", without: tuple[str, ...] = ()) -> "Node":
        return replace(self, value={key: node for key, node in self.entries.items() if key not in without} | entries)

    def plain(self) -> Any:
        """The value as ordinary dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def problem(self, message: str, key: str = "") -> Problem:
        return Problem(message, self.file, self.line, self.column, self.field, key)


class Loader:
    def __init__(self, text: str, file: str) -> None:
        self.text = text
        self.file = file
        self.scalars: list[Node] = []  # All scalars, including keys, in the order that they appear.
        self.repeats: list[tuple[Node, Node]] = []  # For each duplicate key, its first and its repeated occurrence.
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def documents(self) -> list[Node]:
        """Parses the text, and returns its non-empty documents."""
        if bad := yaml.reader.Reader.NON_PRINTABLE.search(self.text):
            before = self.text[: bad.start()]
            message = "YAML does not allow this control character; remove it"
            raise SpecError(Problem(message, self.file, before.count("\n") + 1, len(before) - before.rfind("\n")))
        events = yaml.parse(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        try:
            found = [self._node(event, events, 1) for event in events if isinstance(event, yaml.NodeEvent)]
        except yaml.MarkedYAMLError as error:
            raise SpecError(self._syntax_problem(error)) from None
        return [document for document in found if document.value is not None]

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        place = Node(None, file=self.file, line=event.start_mark.line + 1, column=event.start_mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                _refuse(place, "no anchor before this alias has its name; if it is text that starts with *, quote it")
            node, values, characters, height = self._anchors[event.anchor]
            self._count(place, values, characters, depth + height)
            return replace(node, line=place.line, column=place.column)
        span = (event.start_mark.index, event.end_mark.index)
        if event.tag and event.tag.removeprefix(TAG) not in ("str", "int", "float", "bool", "map", "seq", "set"):
            _refuse(place, "YAML tags are not supported; if this is text that starts with !, quote it")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(place, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            node = replace(place, value=_scalar_value(event), text=event.value, span=span)
            self.scalars.append(node)
        else:
            children = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                children.append(self._node(child, events, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = replace(place, value=children) if is_list else self._mapping(place, children)
        if event.anchor:
            size = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(self._deepest, deepest)
        return node

    def _mapping(self, place: Node, children: list[Node]) -> Node:
        entries: dict[str, Node] = {}
        merged: list[Node] = []
        for key, node in zip(children[::2], children[1::2], strict=True):
            if key.span is None:
                _refuse(key, "a key must be plain text; if this is text that starts with { or [, quote it")
            if key.text.startswith("\xa0"):
                _refuse(key, NO_BREAK_SPACE)
            if key.text == "<<":
                merged += node.items or [node]
                continue
            if key.text in entries:
                self.repeats.append((entries[key.text].key or key, key))
                merged.append(replace(node, value={key.text: replace(node, key=key)}))
                continue
            at = node if node.text else key
            entries[key.text] = replace(node, key=key, line=at.line, column=at.column)
        shadowed: list[Node] = []
        for source in merged:
            if not isinstance(source.value, dict):
                _refuse(source, "<< takes a mapping, or a list of mappings")
            shadowed += [*source.shadowed, *(node for name, node in source.entries.items() if name in entries)]
            entries |= {name: node for name, node in source.entries.items() if name not in entries}
        return replace(place, value=entries, shadowed=tuple(shadowed))

    def _count(self, place: Node, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            _refuse(place, TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters"
            _refuse(place, f"with aliases expanded the file has over {limit}; move data to the workdir")

    def _syntax_problem(self, error: Any) -> Problem:
        # Only libyaml's messages are safe to show. The pure Python parser quotes the file, which may hold secrets.
        reason = error.problem if yaml.__with_libyaml__ else "the syntax is wrong"
        unfinished = "simple key" in str(error.context) or "end of stream" in error.problem
        mark = (unfinished and error.context_mark) or error.problem_mark
        line, column, fix = mark.line + 1, mark.column + 1, "check the indentation, quotes and brackets"
        if "simple key" in str(error.context):
            fix = "write `key: value`, or indent this line if it belongs to the script above"
        elif "mapping values" in error.problem:
            fix = "check the indentation, and quote a value that holds `: `"
            last = self.scalars[-1] if self.scalars else None
            # YAML reads a key with no colon as a scalar that continues to the next line, and reports that line.
            if last and last.span and last.span[1] == mark.index and last.line != line:
                starts_line = not self.text[: last.span[0]].rpartition("\n")[2].strip()
                if starts_line:
                    line, column, fix = last.line, last.column, "is a colon missing on this line?"
        elif "tab" in error.problem or self.text[mark.index : mark.index + 1] == "\t":
            fix = "indent with spaces, not tabs"
        elif "nesting depth" in error.problem:  # libyaml reads ahead, so it can hit its depth limit before ours.
            return Problem(TOO_DEEP, self.file, line, column)
        written = "".join(self.text.split("\n")[(line or 1) - 1 : mark.line + 1])
        if written.startswith("```"):
            fix = "remove the Markdown fence lines"
        # If a no-break space follows the colon, YAML reads `key: value` as one scalar and fails on a later line.
        elif "\xa0" in written or (self.scalars and ":\xa0" in self.scalars[-1].text):
            fix = NO_BREAK_SPACE
        return Problem(f"not valid YAML ({reason}); {fix}", self.file, line, column)


def read_source(source: str | bytes, file: str) -> str:
    """Decodes a YAML file and strips trailing whitespace, except inside values, where a script may depend on it."""
    written = read_text(source, file).split("\n")
    lines = [line.rstrip(" \t") for line in written]
    loader = Loader("\n".join(lines), file)
    if lines != written:
        with suppress(SpecError):  # The caller parses the result, and reports the syntax error then.
            loader.documents()
    number = position = 0
    for start, end in (node.span for node in loader.scalars if node.span):
        number, position = number + loader.text.count("\n", position, start), start
        value = loader.text[start:end].split("\n")
        content = {number + row: line for row, line in enumerate(value) if row and line}
        if not content:
            continue
        # Put the trailing whitespace back on the lines of this multi-line value. Skip the blank lines that could make
        # the YAML invalid: those before the first line of content, and those that lack the value's indentation.
        first, indent = min(content), " " * min(len(line) - len(line.lstrip(" ")) for line in content.values())
        for row in range(number, number + len(value) - (end < len(loader.text))):
            if lines[row] or (row > first and written[row].startswith(indent)):
                lines[row] = written[row]
    return "\n".join(lines)


def _scalar_value(event: Any) -> Any:
    if len(event.value) > MAX_NUMBER_LENGTH:
        return event.value
    tag = event.tag or yaml.resolver.Resolver().resolve(yaml.ScalarNode, event.value, event.implicit)
    if tag.removeprefix(TAG) not in ("null", "bool", "int", "float"):
        return event.value
    try:
        return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, event.value))
    except (ValueError, LookupError):  # Text that does not fit its type, such as `0x_` or `!!bool perhaps`.
        return event.value


def _refuse(place: Node, message: str) -> NoReturn:
    raise SpecError(place.problem(message))
