"""A whole file: its kind, its names, and what its tasks must agree on."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from skyweb.spec import keys
from skyweb.spec.limits import MAX_JOBS, MAX_NAME_LENGTH, MAX_PROBLEMS, MAX_TASKS, MAX_VARIABLES
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Report, quote, suggest
from skyweb.spec.redaction import Secrets
from skyweb.spec.tasks import Document, read_document, read_pool, read_task
from skyweb.spec.values import ArraySpec, IdleRule, Kind, Overrides, Parsed, Problem, Spec, SpecError, TaskSpec
from skyweb.spec.variables import sweep_values
from skyweb.spec.yaml_tree import Loader, Node, read_source

NO_OVERRIDES = Overrides()


def parse(
    source: str | bytes, file: str = "task.yaml", overrides: Overrides = NO_OVERRIDES, *, as_pool: bool = False
) -> Parsed:
    """Raises SpecError with every problem found. `file` is only a name, for messages and for a job without one."""
    loader = Loader(read_source(source, file), file)
    documents = loader.documents()
    secrets = Secrets(documents, overrides.secrets, file)
    report = Report()
    for first, second in loader.repeats:
        key = "this key" if re.search("[=:]", second.text) else quote(second.text)  # NAME=value may hold a secret.
        report.error(second, f"{key} is given twice, on lines {first.line} and {second.line}; keep one")

    def tidy(problems: Iterable[Problem]) -> tuple[Problem, ...]:
        in_order = sorted(problems, key=lambda problem: (problem.line or 0, problem.column or 0))
        return tuple(map(secrets.hide_in, in_order[:MAX_PROBLEMS]))

    header, bodies = _split(documents, file, report)
    if bodies:
        spec, secret_values = _read_job(header, bodies, overrides, secrets, report)
        if as_pool and not any(body.get("pool") is not None or body["service"].get("pool") for body in bodies):
            report.error(bodies[0], "this is not a pool's file; add `pool: {workers: 1}`")
    if report.errors:
        raise SpecError(*tidy(report.errors))
    warnings = _folded(tidy(report.warnings))
    return Parsed(spec, secrets.shown_yaml(loader), secret_values, warnings, tidy(report.unsupported))


def has_header(documents: list[Node]) -> bool:
    """Whether the first document names the job, and is not a task."""
    return any("execution" in first or (documents[1:] and set(first.entries) == {"name"}) for first in documents[:1])


def _folded(warnings: tuple[Problem, ...]) -> tuple[Problem, ...]:
    """One warning for a key that has the same fault in many tasks or alternatives."""
    alike: dict[tuple[str, str], list[Problem]] = {}
    for warning in warnings:
        alike.setdefault((re.sub(r"\[\d+\]", "", warning.field), warning.message), []).append(warning)
    return tuple(
        replace(first, message=f"{first.message} ({len(rest)} more like this)") if rest else first
        for first, *rest in alike.values()
    )


def _split(documents: list[Node], file: str, report: Report) -> tuple[Node, list[Node]]:
    """The header, which may be empty, and the tasks. With no tasks there is always an error."""
    header = Node({}, file=file)
    if has_header(documents):
        header, documents = keys.HEADER.check(documents[0], report), documents[1:]
    if not documents:
        fix = "put `---` between these lines and each task" if header.value else "write one, such as `run: echo hello`"
        report.error(header, f"the file has no task; {fix}")
    elif len(documents) > MAX_TASKS:
        report.error(documents[MAX_TASKS], f"a file has at most {MAX_TASKS} tasks; use a sweep, or several files")
        return header, []
    return header, documents


def _read_job(
    header: Node, bodies: list[Node], overrides: Overrides, secrets: Secrets, report: Report
) -> tuple[Spec, tuple[dict[str, str], ...]]:
    flags = Flags(overrides, report, several_tasks=len(bodies) > 1)
    if (total := len(bodies) * (len(flags.envs) + len(flags.secrets))) > MAX_VARIABLES:
        message = f"the tasks would get {total:,} variables in all, and the limit is {MAX_VARIABLES:,}; use a file"
        raise SpecError(Problem(message, field="--env"))
    documents = [read_document(body, flags, report) for body in bodies]
    kind = _kind(header, documents, report)
    name, task_names = _names(kind, header, documents, flags, report)
    sweep = {} if kind == "pool" else _sweep(documents, flags, report)
    for node in sweep.values():
        if node.value and secrets.copied_to(node):
            report.warn(node, "holds the value of a secret, and is stored readable; take the value out")
    read = [read_task(each, n, flags, sweep, secrets, report) for each, n in zip(documents, task_names, strict=True)]
    tasks = [task for task, _ in read]
    for node in (each.skyweb["preemptible"] for each in documents):
        if node.value and kind == "group":
            report.error(node, "a group cannot be preempted, because its members need each other; remove it")
    spec = Spec(
        kind=kind,
        name=name,
        tasks=tuple(_group_roles(header, tasks, report) if kind == "group" else tasks),
        priority=_agreed([choice["priority"] for each in documents for choice in each.needs.choices], report) or 0,
        workspace=_agreed([each.config["active_workspace"] for each in documents], report),
        array=ArraySpec(
            sweep=_grid(sweep, report),
            max_parallel=_setting("max_parallel", documents, report),
            max_failures=_setting("max_failures", documents, report),
        ),
        idle_gpu=IdleRule(*(_setting(f"idle_gpu_{key}", documents, report) for key in ("below", "after", "action"))),
        notify=tuple(name.lower() for name in _setting("notify", documents, report) or () if name),
        notify_on=_setting("notify_on", documents, report) or Spec.notify_on,
        pool=read_pool(documents[0], flags, report) if kind == "pool" else None,
    )
    for node in (each.skyweb["notify_on"] for each in documents):
        if node.value and not spec.notify:
            report.warn(node, "has no effect without `notify`; name a destination there")
    return spec, tuple(values for _, values in read)


def _setting(key: str, documents: list[Document], report: Report) -> Any:
    return _agreed([each.skyweb[key] for each in documents], report)


def _kind(header: Node, documents: list[Document], report: Report) -> Kind:
    is_group = header.get("execution") == "parallel"
    for key in ("primary_tasks", "termination_delay", "inter_connection"):
        if header.get(key) is not None and not is_group:
            report.error(header[key], "applies only to a group; set `execution: parallel`, or remove it")
    pools = [document for document in documents if document.is_pool]
    if pools and (is_group or len(documents) > 1):
        report.error(pools[0].task["pool"], "a pool's file has one task; move the others to their own files")
    if is_group:
        return "group"
    return "pipeline" if len(documents) > 1 else "pool" if pools else "task"


def _names(kind: Kind, header: Node, documents: list[Document], flags: Flags, report: Report) -> tuple[str, list[str]]:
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
                report.error(node, "a group and each of its tasks need a `name`; add one")
            elif "." in node.text:
                report.error(node, "names in a group cannot hold a dot; use - or _")
    # In a group a task's name is also part of a variable's, where case and - or _ are lost.
    distinct = [each.upper().replace("-", "_") for each in names] if kind == "group" else names
    for index, node in enumerate(nodes):
        if (first := distinct.index(distinct[index])) < index:
            report.error(node, f"{quote(names[index])} clashes with the task on line {nodes[first].line}; rename one")
    return name, names


def _name_from(file: str) -> str:
    stem = re.sub(r"\.[A-Za-z]+$", "", re.split(r"[/\\]", file)[-1])[:MAX_NAME_LENGTH]
    return re.sub(r"[._-]{3,}", "-", re.sub(r"[^A-Za-z0-9._-]+", "-", stem)).strip("._-") or "job"


def _group_roles(header: Node, tasks: list[TaskSpec], report: Report) -> list[TaskSpec]:
    tasks = [replace(task, host_names=header.get("inter_connection")) for task in tasks]
    names = [task.name for task in tasks]
    delay = header["termination_delay"]
    mentions = [(node.value, node) for node in header["primary_tasks"].items if node.value]
    mentions += [(name, node) for name, node in delay.entries.items() if name != "default"]
    for name, node in mentions:
        if name not in names and len(report.errors) < MAX_PROBLEMS:
            report.error(node, f"no task is called {quote(name)}; {suggest(name, names)}")
    primary = header["primary_tasks"].plain() or names
    default = delay.get("default", 0) if isinstance(delay.value, dict) else delay.value or 0
    return [replace(t, primary=t.name in primary, termination_delay=delay.get(t.name, default)) for t in tasks]


def _sweep(documents: list[Document], flags: Flags, report: Report) -> dict[str, Node]:
    """The file's sweep, where a flag replaces one name and `--env` holds one still."""
    written = [document.config["skyweb"]["sweep"] for document in documents]
    _agreed(written, report)
    from_file = {name: node for sweep in written for name, node in sweep.entries.items() if name not in flags.envs}
    from_flags = flags.skyweb.get("sweep", Node({})).entries
    for name in from_flags.keys() & flags.envs.keys():
        report.error(from_flags[name], "is also set by --env; keep one of them")
    return from_file | from_flags


def _grid(sweep: dict[str, Node], report: Report) -> dict[str, tuple[str, ...]]:
    grid = {}
    for name, node in sweep.items():
        grid[name] = sweep_values(name, node, report)
        if (size := math.prod(map(len, grid.values()))) > MAX_JOBS:
            report.error(node, f"takes the sweep to {size:,} jobs, and the limit is {MAX_JOBS:,}; split it")
            break
    return grid


def _agreed(nodes: list[Node], report: Report) -> Any:
    """The value of a setting that belongs to the whole job, wherever it is written."""
    given = [node for node in nodes if node.value is not None]
    for node in given:
        if node.plain() != given[0].plain():
            report.error(node, f"differs from line {given[0].line}, but applies to the whole job; make them the same")
    return given[0].value if given else None
