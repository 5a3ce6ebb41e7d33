"""What the server tells a client or an agent that it cannot work with."""

from skyweb import __version__


def mismatch(peer: str, speaks: int, oldest: int, newest: int) -> str:
    """Empty if the two can work together."""
    if speaks < oldest:
        return f"This {peer} is too old for the server, which is skyweb {__version__}. Upgrade the {peer} to that."
    if speaks > newest:
        return (
            f"This {peer} is too new for the server, which is skyweb {__version__}."
            f" Upgrade the server, or use that version of the {peer}."
        )
    return ""
