"""Formats sizes for people. The agent imports this module, so it must run on Python 3.10."""


def size_text(size: float) -> str:
    """Formats a number of bytes, for example as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"
