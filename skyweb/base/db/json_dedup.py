"""JSON in which what repeats is written once. A flag, an alias or a secret can reach each of a file's hundred tasks.

Packed, it is `{"$texts": [...], "$value": ...}`, and each list in the value starts with what it is:

    ["list", ITEM, ...]
    ["text", INDEX]                  One of `$texts`.
    ["alike", COMMON, OWN, ...]      A list of mappings, each of which is COMMON with its OWN laid over it.
"""

from typing import Any

MIN_SHARED_LENGTH = 64  # Characters.


def pack(value: Any) -> Any:
    """A value in which nothing repeats stays as it is."""
    texts: dict[str, int] = {}
    repeats = False

    def packed(one: Any) -> Any:
        nonlocal repeats
        if isinstance(one, str) and len(one) >= MIN_SHARED_LENGTH:
            repeats |= one in texts
            return ["text", texts.setdefault(one, len(texts))]
        if isinstance(one, dict):
            return {key: packed(entry) for key, entry in one.items()}
        if not isinstance(one, list):
            return one
        if len(one) > 1 and all(isinstance(item, dict) for item in one) and (common := _common(one)):
            repeats = True
            return ["alike", packed(common), *(packed(_without(item, common)) for item in one)]
        return ["list", *map(packed, one)]

    result = packed(value)
    return {"$texts": list(texts), "$value": result} if repeats else value


def unpack(stored: Any) -> Any:
    """What was written once is one object in the result too, so change none of it in place."""
    if not (isinstance(stored, dict) and "$texts" in stored):
        return stored

    def unpacked(one: Any) -> Any:
        if isinstance(one, dict):
            return {key: unpacked(entry) for key, entry in one.items()}
        if not isinstance(one, list):
            return one
        if one[0] == "text":
            return stored["$texts"][one[1]]
        items = list(map(unpacked, one[1:]))
        return items if one[0] == "list" else [_merged(items[0], own) for own in items[1:]]

    return unpacked(stored["$value"])


def _common(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    common = {}
    for key, first in mappings[0].items():
        entries = [mapping.get(key, ...) for mapping in mappings]
        if all(isinstance(entry, dict) for entry in entries):
            common[key] = _common(entries)
        elif all(_same(entry, first) for entry in entries):
            common[key] = first
    return common


def _same(one: Any, other: Any) -> bool:
    """Python takes `true` for 1."""
    if one != other or type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return all(_same(entry, other[key]) for key, entry in one.items())
    return not isinstance(one, list) or all(map(_same, one, other))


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
