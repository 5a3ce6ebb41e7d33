"""Applies a retry's flags to the stored spec of its original."""

from dataclasses import fields, replace
from typing import Any

from jobs.models import Submission
from skyweb.base.db.json_values import from_json, to_json
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.spec import Problem, parse
from skyweb.spec.overrides import flag_name, needs_one_task
from skyweb.spec.resources import INFRA_PARTS
from skyweb.spec.values import Overrides, Parsed, Resources, Spec
from users.secrets.unredact import restore_secrets

# The fields of Resources that a flag sets, where that is not just the field of the same name.
FIELDS_BY_FLAG = {
    "gpus": ["accelerator"],
    "memory": ["memory", "memory_or_more"],
    **{part: ["infra"] for part in INFRA_PARTS},
}


def apply_flags(
    original: Submission, stored: Parsed, flags: Overrides, stopped_at: set[int]
) -> tuple[Parsed, Overrides]:
    """Returns `stored` with the flags applied, and the flags of the launch and the retry together.

    In a job with several tasks, flags for resources and nodes apply only to the stages in `stopped_at`.
    """
    per_task = {key: value for key, value in given_flags(flags).items() if needs_one_task(key)}
    if len(stored.spec.tasks) > 1 and per_task:
        stored = _resize(stored, per_task, stopped_at)
        flags = Overrides(**{key: value for key, value in given_flags(flags).items() if key not in per_task})
    overrides = _combine(Overrides(**original.overrides_json), flags)
    return _parse_new_flags(original, stored, overrides, flags), overrides


def _parse_new_flags(original: Submission, stored: Parsed, overrides: Overrides, new_flags: Overrides) -> Parsed:
    """Returns `stored` with only the changes that the new flags make.

    Parsing the stored file again would not give the stored spec, which has the admin policy's changes, the commit of a
    git workdir, and scripts that are not redacted. So the file is parsed with and without the new flags, and the
    differences are applied to the spec.
    """
    file = f"{stored.spec.name}.yaml"
    text, secrets = restore_secrets(original.yaml, original.yaml, stored.spec, original.sealed_secrets, file)
    before = parse(text, file, Overrides(**original.overrides_json, secrets=secrets))
    after = parse(text, file, replace(overrides, secrets=secrets | overrides.secrets))
    spec = from_json(Spec, _merge(*(to_json(one.spec) for one in (stored, before, after))))
    values = _merge(*(list(one.secret_values) for one in (stored, before, after)))
    warnings = tuple(warning for warning in after.warnings if warning not in before.warnings)
    shown_yaml = after.shown_yaml if new_flags.secrets else stored.shown_yaml
    return Parsed(spec, shown_yaml, tuple(values), stored.warnings + warnings, stored.unsupported + after.unsupported)


def _merge(stored: Any, before: Any, after: Any) -> Any:
    """Applies the differences between two JSON values to a third."""
    if before == after:
        return stored
    if all(isinstance(value, dict) for value in (stored, before, after)):
        kept = {key: value for key, value in stored.items() if key in after or key not in before}
        return kept | {
            key: _merge(stored.get(key), before[key], value) if key in before else value
            for key, value in after.items()
            if key not in before or before[key] != value
        }
    if all(isinstance(value, list) for value in (stored, before, after)) and len(stored) == len(before) == len(after):
        return list(map(_merge, stored, before, after))
    return after


def _combine(old: Overrides, new: Overrides) -> Overrides:
    given: dict[str, Any] = given_flags(new) | {"envs": old.envs | new.envs, "sweep": old.sweep | new.sweep}
    # The parser refuses `infra` beside its parts, so a new pin replaces the whole of an old one.
    unpinned: dict[str, Any] = dict.fromkeys(("infra", *INFRA_PARTS) if new.infra or new.cloud else ())
    return replace(old, **unpinned | given)


def given_flags(overrides: Overrides) -> dict[str, Any]:
    return {one.name: value for one in fields(overrides) if (value := getattr(overrides, one.name)) not in (None, {})}


def _resize(stored: Parsed, flags: dict[str, Any], stages: set[int]) -> Parsed:
    names = listed(map(flag_name, flags))
    if not stages:
        raise Refused(
            f"No task of this job failed, so {names} has none to apply to."
            " Edit its file, and use `skyweb jobs retry --file`."
        )
    changed = {name for flag in flags for name in FIELDS_BY_FLAG.get(flag, [flag])} & vars(Resources()).keys()
    tasks, warnings, unsupported = list(stored.spec.tasks), list[Problem](), list[Problem]()
    for stage in sorted(stages):
        task = tasks[stage]
        # The parser applies these flags only to a file with one task. `memory: 4x` needs that task's CPUs.
        alone = parse("run: 'true'", overrides=Overrides(**{"cpus": task.resources[0].cpus, **flags}))
        [wanted] = alone.spec.tasks
        resources = [
            replace(old, **{name: getattr(new, name) for name in changed})
            for old in task.resources
            for new in wanted.resources
        ]
        distinct = tuple({repr(one): one for one in resources}.values())
        tasks[stage] = replace(task, resources=distinct, num_nodes=flags.get("num_nodes", task.num_nodes))
        warnings += [*alone.warnings, Problem(f"{names}: set only for task {task.name}, where the job stopped.")]
        unsupported += alone.unsupported
    spec = replace(stored.spec, tasks=tuple(tasks))
    return replace(stored, spec=spec, warnings=tuple(warnings), unsupported=tuple(unsupported))
