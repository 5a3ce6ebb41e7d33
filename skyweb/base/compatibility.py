"""Checks whether the server supports a client's API version or an agent's protocol version."""

from skyweb import __version__


def mismatch(peer: str, version: int, oldest: int, newest: int) -> str:
    """Returns a message that says which side to upgrade, or "" if `version` is supported."""
    if version < oldest:
        return f"This {peer} is too old for the server, which is skyweb {__version__}. Upgrade the {peer} to match."
    if version > newest:
        return (
            f"This {peer} is too new for the server, which is skyweb {__version__}."
            f" Upgrade the server, or use that version of the {peer}."
        )
    return ""
