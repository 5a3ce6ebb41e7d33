"""Parses a whole task file: its kind, its names, and the settings that all its tasks share."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from skyweb.spec import keys
from skyweb.spec.limits import MAX_JOBS, MAX_NAME_LENGTH, MAX_PROBLEMS, MAX_TASKS, MAX_VARIABLES
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Problems, quote, suggest
from skyweb.spec.redaction import Redactor
from skyweb.spec.tasks import Document, read_document, read_pool, read_task
from skyweb.spec.values import ArraySpec, IdleRule, Kind, Overrides, Parsed, Problem, Spec, SpecError, TaskSpec
from skyweb.spec.variables import sweep_values
from skyweb.spec.yaml_tree import Loader, Node, read_source

NO_OVERRIDES = Overrides()


def parse(
    source: str | bytes, file: str = "task.yaml", overrides: Overrides = NO_OVERRIDES, *, as_pool: bool = False
) -> Parsed:
    """Parses a task file's text, or raises SpecError with every error found.

    `file` is the file's name, for messages and as the job's default name. It is never opened.
    """
    loader = Loader(read_source(source, file), file)
    documents = loader.documents()
    redactor = Redactor(documents, overrides.secrets, file)
    problems = Problems()
    for first, second in loader.repeats:
        key = "this key" if re.search("[=:]", second.text) else quote(second.text)  # NAME=value may hold a secret.
        problems.error(second, f"{key} is given twice, on lines {first.line} and {second.line}; keep one")

    def sort_and_redact(found: Iterable[Problem]) -> tuple[Problem, ...]:
        in_order = sorted(found, key=lambda problem: (problem.line or 0, problem.column or 0))
        return tuple(map(redactor.redact_problem, in_order[:MAX_PROBLEMS]))

    header, bodies = _split_header(documents, file, problems)
    if bodies:
        spec, secret_values = _read_job(header, bodies, overrides, redactor, problems)
        if as_pool and not any(body.get("pool") is not None or body["service"].get("pool") for body in bodies):
            problems.error(bodies[0], "this is not a pool's file; add `pool: {workers: 1}`")
    if problems.errors:
        raise SpecError(*sort_and_redact(problems.errors))
    warnings = _merge_repeats(sort_and_redact(problems.warnings))
    return Parsed(spec, redactor.shown_yaml(loader), secret_values, warnings, sort_and_redact(problems.unsupported))


def has_header(documents: list[Node]) -> bool:
    """Whether the first document is a header, which names a pipeline or group, rather than a task."""
    return any("execution" in first or (documents[1:] and set(first.entries) == {"name"}) for first in documents[:1])


def _merge_repeats(warnings: tuple[Problem, ...]) -> tuple[Problem, ...]:
    """Replaces identical warnings about one key, from several tasks or alternatives, with one warning and a count."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for warning in warnings:
        groups.setdefault((re.sub(r"\[\d+\]", "", warning.field), warning.message), []).append(warning)
    return tuple(
        replace(first, message=f"{first.message} ({len(rest)} more like this)") if rest else first
        for first, *rest in groups.values()
    )


def _split_header(documents: list[Node], file: str, problems: Problems) -> tuple[Node, list[Node]]:
    """Splits YAML documents into the header (see `has_header`), which may be empty, and the tasks.

    Whenever it returns no tasks, it has added an error to `problems`.
    """
    header = Node({}, file=file)
    if has_header(documents):
        header, documents = keys.HEADER.check(documents[0], problems), documents[1:]
    if not documents:
        fix = "put `---` between these lines and each task" if header.value else "write one, such as `run: echo hello`"
        problems.error(header, f"the file has no task; {fix}")
    elif len(documents) > MAX_TASKS:
        problems.error(documents[MAX_TASKS], f"a file has at most {MAX_TASKS} tasks; use a sweep, or several files")
        return header, []
    return header, documents


def _read_job(
    header: Node, bodies: list[Node], overrides: Overrides, redactor: Redactor, problems: Problems
) -> tuple[Spec, tuple[dict[str, str], ...]]:
    flags = Flags(overrides, problems, several_tasks=len(bodies) > 1)
    if (total := len(bodies) * (len(flags.envs) + len(flags.secrets))) > MAX_VARIABLES:
        message = f"the tasks would get {total:,} variables in all, and the limit is {MAX_VARIABLES:,}; use a file"
        raise SpecError(Problem(message, field="--env"))
    documents = [read_document(body, flags, problems) for body in bodies]
    kind = _kind(header, documents, problems)
    name, task_names = _names(kind, header, documents, flags, problems)
    sweep = {} if kind == "pool" else _sweep(documents, flags, problems)
    for node in sweep.values():
        if node.value and redactor.contains_secret(node):
            problems.warn(node, "holds the value of a secret, and is stored readable; take the value out")
    read = [read_task(each, n, flags, sweep, redactor, problems) for each, n in zip(documents, task_names, strict=True)]
    tasks = [task for task, _ in read]
    for node in (each.skyweb["preemptible"] for each in documents):
        if node.value and kind == "group":
            problems.error(node, "a group cannot be preempted, because its members need each other; remove it")
    for task, node in zip(tasks, (each.skyweb["no_cache"] for each in documents), strict=True):
        affected = tasks if "no_cache" in flags.skyweb else [task]
        if node.value and not any(one.setup or one.workdir for one in affected):
            problems.warn(node, "has no effect without `setup` or a workdir, since nothing else is reused")
    spec = Spec(
        kind=kind,
        name=name,
        tasks=tuple(_group_roles(header, tasks, problems) if kind == "group" else tasks),
        priority=_job_wide_value(
            [choice["priority"] for each in documents for choice in each.resources.choices], problems
        )
        or 0,
        workspace=_job_wide_value([each.config["active_workspace"] for each in documents], problems),
        array=ArraySpec(
            sweep=_sweep_grid(sweep, problems),
            max_parallel=_job_setting("max_parallel", documents, problems),
            max_failures=_job_setting("max_failures", documents, problems),
        ),
        idle_gpu=IdleRule(
            *(_job_setting(f"idle_gpu_{key}", documents, problems) for key in ("below", "after", "action"))
        ),
        notify=tuple(name.lower() for name in _job_setting("notify", documents, problems) or () if name),
        notify_on=_job_setting("notify_on", documents, problems) or Spec.notify_on,
        pool=read_pool(documents[0], flags, problems) if kind == "pool" else None,
    )
    for node in (each.skyweb["notify_on"] for each in documents):
        if node.value and not spec.notify:
            problems.warn(node, "has no effect without `notify`; name a destination there")
    return spec, tuple(values for _, values in read)


def _job_setting(key: str, documents: list[Document], problems: Problems) -> Any:
    return _job_wide_value([each.skyweb[key] for each in documents], problems)


def _kind(header: Node, documents: list[Document], problems: Problems) -> Kind:
    is_group = header.get("execution") == "parallel"
    for key in ("primary_tasks", "termination_delay", "inter_connection"):
        if header.get(key) is not None and not is_group:
            problems.error(header[key], "applies only to a group; set `execution: parallel`, or remove it")
    pools = [document for document in documents if document.is_pool]
    if pools and (is_group or len(documents) > 1):
        problems.error(pools[0].task["pool"], "a pool's file has one task; move the others to their own files")
    if is_group:
        return "group"
    return "pipeline" if len(documents) > 1 else "pool" if pools else "task"


def _names(
    kind: Kind, header: Node, documents: list[Document], flags: Flags, problems: Problems
) -> tuple[str, list[str]]:
    """Returns the job's name and the name of each task."""
    nodes = [document.task["name"] for document in documents]
    given = flags.name or header["name"]
    if kind in ("task", "pool"):
        name = given.value or nodes[0].value or _name_from(header.file or nodes[0].file)
        return name, [(flags.name or nodes[0]).value or name]
    name = given.value or _name_from(header.file)
    names = [node.value or f"{name[: MAX_NAME_LENGTH - 4].rstrip('._-')}-{i}" for i, node in enumerate(nodes)]
    if kind == "group":
        for node in (given, *nodes):
            if not node.text:
                problems.error(node, "a group and each of its tasks need a `name`; add one")
            elif "." in node.text:
                problems.error(node, "names in a group cannot hold a dot; use - or _")
    # In a group, each task's name becomes part of an environment variable's name, in upper case and with _ for -. So
    # `a-b` and `A_B` clash.
    distinct = [each.upper().replace("-", "_") for each in names] if kind == "group" else names
    for index, node in enumerate(nodes):
        if (first := distinct.index(distinct[index])) < index:
            problems.error(node, f"{quote(names[index])} clashes with the task on line {nodes[first].line}; rename one")
    return name, names


def _name_from(file: str) -> str:
    stem = re.sub(r"\.[A-Za-z]+$", "", re.split(r"[/\\]", file)[-1])[:MAX_NAME_LENGTH]
    return re.sub(r"[._-]{3,}", "-", re.sub(r"[^A-Za-z0-9._-]+", "-", stem)).strip("._-") or "job"


def _group_roles(header: Node, tasks: list[TaskSpec], problems: Problems) -> list[TaskSpec]:
    """Applies the header's `primary_tasks`, `termination_delay` and `inter_connection` to a group's tasks."""
    tasks = [replace(task, host_names=header.get("inter_connection")) for task in tasks]
    names = [task.name for task in tasks]
    delay = header["termination_delay"]
    mentions = [(node.value, node) for node in header["primary_tasks"].items if node.value]
    mentions += [(name, node) for name, node in delay.entries.items() if name != "default"]
    for name, node in mentions:
        if name not in names and len(problems.errors) < MAX_PROBLEMS:
            problems.error(node, f"no task is called {quote(name)}; {suggest(name, names)}")
    primary = header["primary_tasks"].plain() or names
    default = delay.get("default", 0) if isinstance(delay.value, dict) else delay.value or 0
    return [replace(t, primary=t.name in primary, termination_delay=delay.get(t.name, default)) for t in tasks]


def _sweep(documents: list[Document], flags: Flags, problems: Problems) -> dict[str, Node]:
    """Maps each swept variable to its values. `--sweep` replaces them, and `--env` removes a variable's sweep."""
    written = [document.config["skyweb"]["sweep"] for document in documents]
    _job_wide_value(written, problems)
    from_file = {name: node for sweep in written for name, node in sweep.entries.items() if name not in flags.envs}
    from_flags = flags.skyweb.get("sweep", Node({})).entries
    for name in from_flags.keys() & flags.envs.keys():
        problems.error(from_flags[name], "is also set by --env; keep one of them")
    return from_file | from_flags


def _sweep_grid(sweep: dict[str, Node], problems: Problems) -> dict[str, tuple[str, ...]]:
    grid = {}
    for name, node in sweep.items():
        grid[name] = sweep_values(name, node, problems)
        if (size := math.prod(map(len, grid.values()))) > MAX_JOBS:
            problems.error(node, f"takes the sweep to {size:,} jobs, and the limit is {MAX_JOBS:,}; split it")
            break
    return grid


def _job_wide_value(nodes: list[Node], problems: Problems) -> Any:
    """Returns the one value of a setting that applies to the whole job, or None if no task sets it.

    `nodes` has the setting as each task wrote it. Values that differ are reported as errors.
    """
    given = [node for node in nodes if node.value is not None]
    for node in given:
        if node.plain() != given[0].plain():
            problems.error(node, f"differs from line {given[0].line}, but applies to the whole job; make them the same")
    return given[0].value if given else None
