"""Parses the `.env` files that `--env-file` and `--secret-file` name."""

import io
import re
from collections.abc import Iterator, Mapping

from dotenv.parser import parse_stream

from skyweb.spec.limits import MAX_ENVIRONMENT_BYTES, MAX_PROBLEMS
from skyweb.spec.text import VARIABLE_NAME, read_text, unfit_for_exec
from skyweb.spec.values import Problem, SpecError

# ${NAME}, ${NAME:-default} or ${NAME-default}. A default may hold a ${NAME}.
_REFERENCE = re.compile(rf"\$\{{({VARIABLE_NAME})(?:(:?-)((?:\$\{{{VARIABLE_NAME}\}}|[^{{}}])*+))?\}}")


def read_env_file(source: bytes, file: str, shell: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns the file's variables. `${NAME}` is replaced if an earlier line set NAME, and otherwise stays as written.

    `${NAME:-default}` also looks in `shell`, the variables of the user's shell, before it takes the default.
    Error messages never quote a line, because it may hold a secret.
    """
    variables: dict[str, str] = {}
    problems = []
    size = 0
    text = "\n".join(line.rstrip(" \t") for line in read_text(source, file).split("\n"))
    for binding in parse_stream(io.StringIO(text)):
        if binding.key is None and not binding.error:
            continue
        written = binding.original.string
        line = binding.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        if binding.key is None or binding.value is None:
            problems.append(Problem("write NAME=value, and close any quote that it opens", file, line))
        elif not re.fullmatch(VARIABLE_NAME, binding.key):
            problems.append(Problem("a name has letters, digits and _, and no digit first", file, line))
        else:
            parts = []
            for part in _expand(binding.value, variables, shell or {}):
                if (size := size + len(part)) > MAX_ENVIRONMENT_BYTES:
                    raise SpecError(Problem(f"the values come to over {MAX_ENVIRONMENT_BYTES:,} bytes", file, line))
                parts.append(part)
            variables[binding.key] = "".join(parts)
            if reason := unfit_for_exec(binding.key, variables[binding.key]):
                problems.append(Problem(reason, file, line, field=binding.key))
    if problems:
        raise SpecError(*problems[:MAX_PROBLEMS])
    return variables


def _expand(text: str, variables: Mapping[str, str], shell: Mapping[str, str]) -> Iterator[str]:
    end = 0
    for reference in _REFERENCE.finditer(text):
        yield text[end : reference.start()]
        end, (name, operator, default) = reference.end(), reference.groups()
        if not operator:
            yield variables.get(name, reference[0])
        elif (value := variables.get(name, shell.get(name))) or (value is not None and operator == "-"):
            yield value
        else:
            yield from _expand(default, variables, shell)
    yield text[end:]
