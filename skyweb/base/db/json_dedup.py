"""Packs JSON so that repeated parts are stored once.

A command-line flag, a YAML alias or a secret can be copied into each of a file's hundred tasks. The packed form is
`{"$texts": [...], "$value": ...}`, and each list in `$value` starts with a tag:

    ["list", ITEM, ...]
    ["text", INDEX]                  The string at that index of `$texts`.
    ["alike", COMMON, OWN, ...]      A list of mappings, each of which is COMMON merged with its OWN.
"""

from typing import Any

MIN_SHARED_LENGTH = 64  # Shorter strings are not moved to `$texts`.


def pack(value: Any) -> Any:
    """Returns the packed form, or the value itself if nothing in it repeats."""
    texts: dict[str, int] = {}
    repeats = False

    def packed(node: Any) -> Any:
        nonlocal repeats
        if isinstance(node, str) and len(node) >= MIN_SHARED_LENGTH:
            repeats |= node in texts
            return ["text", texts.setdefault(node, len(texts))]
        if isinstance(node, dict):
            return {key: packed(entry) for key, entry in node.items()}
        if not isinstance(node, list):
            return node
        if len(node) > 1 and all(isinstance(item, dict) for item in node) and (common := _common(node)):
            repeats = True
            return ["alike", packed(common), *(packed(_without(item, common)) for item in node)]
        return ["list", *map(packed, node)]

    result = packed(value)
    return {"$texts": list(texts), "$value": result} if repeats else value


def unpack(stored: Any) -> Any:
    """Reverses `pack`. Repeated parts of the result are the same object, so do not modify the result in place."""
    if not (isinstance(stored, dict) and "$texts" in stored):
        return stored

    def unpacked(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: unpacked(entry) for key, entry in node.items()}
        if not isinstance(node, list):
            return node
        if node[0] == "text":
            return stored["$texts"][node[1]]
        items = list(map(unpacked, node[1:]))
        return items if node[0] == "list" else [_merged(items[0], own) for own in items[1:]]

    return unpacked(stored["$value"])


def _common(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the entries that all the mappings share, including those of nested mappings."""
    common = {}
    for key, first in mappings[0].items():
        entries = [mapping.get(key, ...) for mapping in mappings]
        if all(isinstance(entry, dict) for entry in entries):
            common[key] = _common(entries)
        elif all(_same(entry, first) for entry in entries):
            common[key] = first
    return common


def _same(node: Any, other: Any) -> bool:
    """Returns whether two JSON values are equal in type as well as value. Plain `==` would equate `True` and `1`."""
    if node != other or type(node) is not type(other):
        return False
    if isinstance(node, dict):
        return all(_same(entry, other[key]) for key, entry in node.items())
    return not isinstance(node, list) or all(map(_same, node, other))


def _without(mapping: dict[str, Any], common: dict[str, Any]) -> dict[str, Any]:
    own = {}
    for key, entry in mapping.items():
        if key not in common:
            own[key] = entry
        elif isinstance(entry, dict) and (rest := _without(entry, common[key])):
            own[key] = rest
    return own


def _merged(common: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return common | {key: _merged(common[key], entry) if key in common else entry for key, entry in own.items()}
