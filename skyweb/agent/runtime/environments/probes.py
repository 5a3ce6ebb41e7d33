"""Reads a `setup` for the signs that it would act differently if its packages were installed already."""

import re
from collections.abc import Iterator, Mapping

from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.environments import declarations

_INSTALL = r"(?:(?:python[\d.]* +-m +|uv +)?pip[\d.]*|conda) +install\b"
# What may follow a test, and give the same result whichever way the test went.
_HARMLESS = re.compile(rf"\s*(?:true|:|exit +[1-9]\d*|echo\b[^;&|>]*|{_INSTALL}[^;&|]*)\s*")
_CONDITION = re.compile(r"\b(?:if|elif|while|until|case)\s(.*?)(?:\b(?:then|do)\b|$)")
_SUBSTITUTION = re.compile(r"\$\((.*)\)|`(.*)`")
_LISTS_PACKAGES = r"\b(?:pip[\d.]* +(?:show|list|freeze|check)|conda +list)\b"
_ASKS_PYTHON = re.compile(
    rf"{_LISTS_PACKAGES}|site-packages"
    r"|\bpython[\d.]* +(?!-m +(?:pip|venv)\b|-V|--version|\d|>|&|2>)[^\s|;]"
)
_ALWAYS_THERE = re.compile(r"(?:python|pip)[\d.]*|conda|uv|(?:de)?activate")
# With these, the same name and version can stand for other files.
_UNSEEN_SOURCE = re.compile(
    r"--find-links[ =]+(?!['\"]?http)|\bpip\b.* -f +(?!['\"]?http)|\bconda\b.* --clone\b"
    r"|(?:-r|--requirement|-f|--file)[ =]+['\"]?https?://\S+\.(?:txt|ya?ml)\b"
)
_UNINSTALL = re.compile(r"\bpip[\d.]* +uninstall\b([^;&|>#\n]*)")
_GUARDED_IMPORT = re.compile(r"ImportError|ModuleNotFoundError|find_spec")


def why_not_to_reuse(texts: Mapping[str, str]) -> str:
    """`texts` are from `scripts.with_named_files`. Returns "" if only `tested_words` could still be a reason."""
    if _swaps_packages(["\n".join(_lines(text)) for path, text in texts.items() if scripts.is_shell(path)]):
        return "`setup` uninstalls a package, which could take the files of another that it installs later"
    for path, text in texts.items():
        name = path or "`setup`"
        if scripts.is_shell(path):
            if _UNSEEN_SOURCE.search("\n".join(_lines(text))):
                return f"{name} installs from a folder or a list that may have changed"
            is_probing = any(map(_ASKS_PYTHON.search, _tested(text)))
        else:
            is_installer = (
                path.endswith(".py") and not path.endswith("setup.py") and re.search(r"\bpip\b\W+install", text)
            )
            is_probing = bool(is_installer and re.search("subprocess|os.system", text) and _GUARDED_IMPORT.search(text))
        if is_probing:
            return f"{name} tests what is installed, and might act differently if it were there already"
    return ""


def tested_words(texts: Mapping[str, str]) -> list[str]:
    """Returns the words in the commands whose result `setup` tests. A saved program of that name changes the result."""
    tested = (part for path, text in texts.items() if scripts.is_shell(path) for part in _tested(text))
    words = {word for part in tested for word in re.findall(r"[\w.+-]+", re.sub(f"{_INSTALL}[^;&|]*", "", part))}
    return sorted(word for word in words if not _ALWAYS_THERE.fullmatch(word))


def _swaps_packages(shell_scripts: list[str]) -> bool:
    """Two packages may share files, as opencv-python and opencv-python-headless do.

    Uninstalling the first would then break a restored second, which its installer would still take for installed.
    """
    for script in shell_scripts:
        for found in _UNINSTALL.finditer(script):
            later = "\n".join([script[found.end() :], *(other for other in shell_scripts if other is not script)])
            installs = " ".join(re.findall(f"{_INSTALL}.*", later))
            if installs and declarations.names_in(re.sub(r" -\S+| \d$", "", found[1])) - declarations.names_in(
                installs
            ):
                return True
    return False


def _tested(script: str) -> Iterator[str]:
    """Yields the commands whose exit code or output decides what the script does next."""
    lines = _lines(script)
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        yield from _CONDITION.findall(line)
        test, is_tested, otherwise = line.partition("||")
        if is_tested and not all(map(_HARMLESS.fullmatch, otherwise.split("||"))):
            yield test
        if "$?" in line + following or re.search(r"&&\s*(?:\{|exit|return|\w+=)", line):
            yield line
        if not line.lstrip().startswith("echo"):
            substituted = ("".join(groups) for groups in _SUBSTITUTION.findall(line))
            yield from (one for one in substituted if re.search(rf"{_LISTS_PACKAGES}|\bwhich |command -v|\|\|", one))


def _lines(script: str) -> list[str]:
    joined = re.sub(r"\\\n|(?<=\|\||&&)[ \t]*\n", " ", scripts.without_comments(script))
    return [line for line in joined.splitlines() if line.strip()] or [""]
