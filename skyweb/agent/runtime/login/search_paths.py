"""Expands `$PATH`, `$HOME` and the like in the search paths that a task's `envs` sets.

The job's shell does the expanding, since only it knows the values that an image gives.
"""

import re
import shlex

NAMES = frozenset(
    (
        *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONPATH", "MANPATH", "MODULEPATH"),
        *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH"),
        *("CLASSPATH", "NODE_PATH", "PERL5LIB"),
    )
)
_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?::?-([^${}:]*))?\}", re.ASCII)
_SEPARATOR = re.compile(r":(?![^${}:]*\})")  # A colon, but for the one in ${NAME:-default}.
# ${NAME:+:$NAME} and ${NAME:+$NAME:}, with which scripts avoid an empty entry.
_IF_SET = re.compile(r"\$\{(\w+):\+(:?\$(?:\1|\{\1\}):?)\}")


def command(name: str, value: str) -> str:
    """Returns the shell command that sets the variable. It runs nothing that the value holds."""
    entries = []
    for entry in _SEPARATOR.split(_IF_SET.sub(r"\2", value)):
        parts = _REFERENCE.split(re.sub("^~(?=/|$)", "${HOME}", entry))
        word = shlex.quote(parts[0])
        for bare, braced, default, text in zip(parts[1::4], parts[2::4], parts[3::4], parts[4::4], strict=True):
            word += f"${{{bare or braced}:-{shlex.quote(default or '')}}}{shlex.quote(text)}"
        # An empty entry stands for the current folder, which an unset variable must not add.
        entries.append(f"_entry={word}; _path+={'${_entry:+:$_entry}' if entry else ':'}")
    return f'_path=; {"; ".join(entries)}; export {name}="${{_path#:}}"; unset _entry _path'
