"""The forms that create and edit a schedule."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest
from django.utils import timezone

from jobs.actions.submit import Launch
from jobs.models import Schedule
from jobs.schedules import actions
from jobs.schedules.frozen import Frozen
from pools.access import visible_pools
from skyweb.base.web.file_editor import FileForm
from skyweb.base.web.forms import with_labels
from skyweb.spec import MAX_JOBS
from users.access import Caller, caller_of, visible_workspaces
from users.web.action_forms import EditForm, text_field

# The flags whose names do not read as words.
FLAG_LABELS = {"envs": "Variable", "cpus": "CPUs", "gpus": "GPUs", "num_nodes": "Nodes", "image_id": "Image"}


class ScheduleFields(FileForm):
    cron = text_field(initial="0 2 * * *", help_text="Minute, hour, day, month, day of week.")
    time_zone = text_field(initial=timezone.get_current_timezone_name, help_text="Such as Europe/Berlin.")
    overlap = forms.ChoiceField(label="If the previous run has not ended", choices=Schedule.Overlap)
    missed = forms.ChoiceField(label="After the scheduler was down", choices=Schedule.Missed)
    name = text_field(required=False)
    num_jobs = forms.IntegerField(label="Copies", required=False, min_value=1, max_value=MAX_JOBS)
    pool = forms.ChoiceField(required=False)
    workspace = forms.ChoiceField(required=False)
    no_cache = forms.BooleanField(label="Rebuild environments", required=False)

    def set_choices(self, field: str, names: Iterable[str], automatic: bool = True) -> None:
        choices = [*[("", "Automatic")] * automatic, *((name, name) for name in dict.fromkeys(names))]
        self.fields[field].choices = choices  # type: ignore[attr-defined]


class NewSchedule(ScheduleFields):
    file_name = forms.CharField(required=False, max_length=255, widget=forms.HiddenInput)

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.POST if request.method == "POST" else None)
        self.caller = caller_of(request)
        self.set_choices("pool", _pool_names(self.caller))
        self.set_choices("workspace", _workspace_names(self.caller))

    def create(self, idempotency_key: str = "", dry_run: bool = False) -> tuple[Schedule, list[str]]:
        given = self.cleaned_data
        flags = self.overrides(name=given["name"] or None, no_cache=given["no_cache"] or None)
        options: dict[str, Any] = {name: given[name] or None for name in ("pool", "workspace", "num_jobs")}
        launch = Launch(given["yaml"], given["file_name"] or "task.yaml", flags, **options)
        timing = actions.Timing(*(given[name] for name in actions.TIMING_FIELDS))
        return actions.create_schedule(self.caller, launch, timing, idempotency_key, dry_run)


class EditSchedule(EditForm, ScheduleFields):
    key, title, button = "schedule", "Edit the schedule", "Save"
    remove = forms.MultipleChoiceField(
        label="Remove settings that override the file", required=False, widget=forms.CheckboxSelectMultiple
    )
    merged_fields = ("secrets", "remove")
    field_order = ["name", *actions.TIMING_FIELDS, "yaml"]

    def prepare(self) -> None:
        self.auto_id = "id_%s"  # The editor's template refers to `id_yaml`.
        schedule, frozen = self.subject, Frozen.for_display(self.subject)
        flags, pool = dict(frozen.shown_flags), schedule.pool
        self.stored_envs: dict[str, str] = flags.pop("envs", {})
        self.initial = {name: getattr(schedule, name) for name in (*actions.TIMING_FIELDS, "yaml", "name")} | {
            "num_jobs": frozen.launch.num_jobs,
            "pool": f"{pool}{' (deleted)' * bool(pool.removed_at)}" if pool else "",
            "workspace": schedule.workspace.name,
            "no_cache": bool(flags.get("no_cache") and flags.pop("no_cache")),
            "envs": "\n".join(_line(*pair) for pair in self.stored_envs.items()),
        }
        flags.pop("name", None)
        self.set_choices("pool", filter(None, [self.initial["pool"], *_pool_names(self.caller)]))
        self.set_choices("workspace", _workspace_names(self.caller), automatic=False)
        self.fields["envs"].widget.attrs["rows"] = min(len(self.stored_envs) + 2, 10)
        self.fields["secrets"].label = "Secrets to add or replace"
        if removable := describe_flags(flags, frozen.hidden_variables):
            self.fields["remove"].choices = list(removable.items())  # type: ignore[attr-defined]
        else:
            del self.fields["remove"]

    def perform(self, **values: Any) -> str:
        """Unlike `EditForm.perform`, this opens no transaction, because the admin policy may be slow."""
        schedule, warnings = self.update(self.edits(self.request))
        for warning in warnings:
            messages.warning(self.request, with_labels(self, warning))
        if schedule.edited_at == self.subject.edited_at:
            return "Nothing was edited, so nothing was changed."
        return f"Saved {schedule}."

    def update(self, edits: Mapping[str, Any], dry_run: bool = False) -> tuple[Schedule, list[str]]:
        changes: dict[str, Any] = {
            name: edits[name] for name in (*actions.TIMING_FIELDS, "yaml", "workspace") if name in edits
        }
        changes |= {name: edits[name] or None for name in ("name", "num_jobs", "pool", "no_cache") if name in edits}
        for flag, _, key in (choice.partition(".") for choice in edits.get("remove", ())):
            changes[flag] = changes.get(flag, {}) | {key: None} if key else None
        typed = self.overrides()
        if "envs" in edits:
            # An untouched line keeps its exact value, in which reading it again would replace any `${NAME}`.
            lines = edits["envs"].splitlines()
            kept = {name for name, value in self.stored_envs.items() if _line(name, value) in lines}
            kept -= {name for name in kept if sum(line.startswith(f"{name}=") for line in lines) > 1}
            changed = dict.fromkeys(self.stored_envs) | typed.envs
            changes["envs"] = {name: value for name, value in changed.items() if name not in kept}
        if "secrets" in edits:
            changes["secrets"] = changes.get("secrets", {}) | typed.secrets
        return actions.update_schedule(self.caller, self.subject.id, changes, dry_run)


def describe_flags(flags: Mapping[str, Any], secret_names: Iterable[str]) -> dict[str, str]:
    """Describes each flag in words, by a key such as `gpus` or `sweep.LR`."""
    described: dict[str, str] = {}
    for flag, value in flags.items():
        label = FLAG_LABELS.get(flag, flag.replace("_", " ").capitalize().replace("gpu", "GPU"))
        if isinstance(value, dict):
            described |= {f"{flag}.{key}": f"{label}: {key}={one}" for key, one in value.items()}
        else:
            described[flag] = f"{label}: {('yes' if value else 'no') if isinstance(value, bool) else value}"
    return described | {f"secrets.{name}": f"Secret: {name}" for name in secret_names}


def _line(name: str, value: str) -> str:
    is_plain = re.fullmatch(r"[-+.,:/@\w]*", value)
    return f"{name}={value if is_plain else json.dumps(value, ensure_ascii=False)}"


def _pool_names(caller: Caller) -> Iterable[str]:
    return visible_pools(caller).values_list("name", flat=True)


def _workspace_names(caller: Caller) -> Iterable[str]:
    return visible_workspaces(caller).order_by("name").values_list("name", flat=True)
