"""The forms that apply a pool file, and that edit the file which a pool has."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.db import transaction

from pools import in_force, versions
from pools.access import require_pool_owner
from pools.apply import Draft, draft_pool, parse_pool_file, require_live, save_draft
from pools.models import Pool, PoolVersion
from pools.questions import ask_to_apply
from pools.secrets import SHARED_SCOPES, are_withdrawn
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.file_editor import FileForm
from skyweb.base.web.forms import with_labels
from skyweb.base.wording import listed
from skyweb.spec import REDACTED, Overrides, SpecError, read_env_file
from skyweb.spec.values import Parsed
from users.access import visible_workspaces
from users.secrets.unredact import restore_secrets
from users.web.action_forms import NO_AUTOCORRECT, ActionForm, EditForm

FILE_NAME = "pool.yaml"
NEW_FILE = "pool:\n  workers: 1\n\nresources:\n  cpus: 1\n\nsetup: |\n  echo 'This runs once on each worker.'\n"
MODES = [
    (PoolVersion.Mode.ROLLING, "A few at a time (rolling)"),
    (PoolVersion.Mode.BLUE_GREEN, "All together (blue-green)"),
]


class PoolFileForm(ActionForm, FileForm):
    key, button = "file", "Apply"
    mode = forms.ChoiceField(label="Replace workers", choices=MODES)
    field_order = ["name", "workspace", "yaml", "mode"]
    applied: Pool

    def prepare(self) -> None:
        self.caller.require_member("apply pools")
        self.auto_id = "id_%s"  # The editor's template and script expect these ids.
        self.initial.update({"yaml": NEW_FILE, "mode": PoolVersion.Mode.ROLLING})

    def parse(self) -> Parsed:
        raise NotImplementedError

    def draft(self, parsed: Parsed) -> Draft:
        raise NotImplementedError

    def question(self, draft: Draft) -> Question | None:
        """Returns what to ask before an existing pool is changed, or None if it would stay as it is."""
        return ask_to_apply(self.caller, require_live(draft.pool), draft)

    def check(self) -> dict[str, Any]:
        """Does what `perform` does, and undoes it. Returns the template context that says what would happen."""
        draft = self.draft(self.parse())
        question = self.question(draft) if draft.pool.pk else None
        if question or not draft.pool.pk:
            with writing(wake=None):
                save_draft(self.caller, draft)
                transaction.set_rollback(True)
        return {"draft": draft, "changes": question, "warnings": draft.warnings}

    def perform(self, **values: Any) -> str:
        draft = self.draft(self.parse())
        with writing():
            self.applied = draft.pool
            if draft.pool.pk:
                if not (question := self.question(draft)):
                    return "Nothing was edited, so nothing was changed."
                confirm(self.request, question)
            self.applied = save_draft(self.caller, draft)
        for warning in draft.warnings:
            messages.warning(self.request, with_labels(self, str(warning)))
        return f"Applied to pool {self.applied}."


class NewPoolFile(PoolFileForm):
    """Like `skyweb pool apply`, it replaces the whole of a pool that has the name already."""

    title = "Apply a pool file"
    # Required only in the browser, so that the live check of the file works before a name is typed.
    name = forms.CharField(
        label="Pool name", required=False, max_length=255, widget=forms.TextInput(NO_AUTOCORRECT | {"required": True})
    )
    workspace = forms.ChoiceField(required=False)

    def prepare(self) -> None:
        super().prepare()
        names = visible_workspaces(self.caller).order_by("name").values_list("name", "name")
        self.fields["workspace"].choices = [("", "Automatic"), *names]  # type: ignore[attr-defined]

    def check(self) -> dict[str, Any]:
        needs_name = not self.cleaned_data["name"]
        if needs_name:
            self.cleaned_data["name"] = f"new-{uuid4().hex[:8]}"
        return super().check() | {"needs_name": needs_name}

    def parse(self) -> Parsed:
        if not self.cleaned_data["name"]:
            raise Refused("name: give the pool a name.")
        return parse_pool_file(self.cleaned_data["name"], self.cleaned_data["yaml"], FILE_NAME, self.overrides())

    def draft(self, parsed: Parsed) -> Draft:
        given = self.cleaned_data
        return draft_pool(self.caller, given["name"], parsed, {}, given["mode"], given["workspace"])

    def question(self, draft: Draft) -> Question | None:
        question = ask_to_apply(self.caller, require_live(draft.pool), draft)
        return replace(question, losses=[f"Pool {draft.pool} exists. This replaces its file.", *question.losses])


class EditPoolFile(PoolFileForm, EditForm):
    """Keeps all that is in force and was not edited, including what was set outside the file."""

    title = "Edit the file"
    drop = forms.MultipleChoiceField(
        label="Drop what was set outside the file",
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="Each of these stays in force, unless you tick it or edit its key in the file.",
    )
    merged_fields = ["drop"]

    def prepare(self) -> None:
        super().prepare()
        require_pool_owner(self.caller, self.subject)
        self.outside = outside = in_force.outside_file(self.subject)
        choices = [(one.fields[0], f"{one.label}: {one.describe(values)}") for one, values in outside.settings.items()]
        choices += [(f"secret-{name}", f"Secret {name}") for name in outside.secrets]
        self.fields["drop"].choices = choices  # type: ignore[attr-defined]
        if not choices:
            del self.fields["drop"]
        self.fields["envs"].help_text = "These override the file's `envs`."
        self.initial["envs"] = "\n".join(_env_line(*one) for one in outside.envs.items())
        if version := self.subject.version:
            self.initial.update({"yaml": version.yaml, "mode": version.mode})
            if (names := version.spec.tasks[0].secrets) and not are_withdrawn(version):
                kept = f"In force: {listed(names, 50)}. Type one only to give it a new value."
                self.fields["secrets"].help_text = f"{self.fields['secrets'].help_text} {kept}"

    def clean(self) -> dict[str, Any]:
        """A field that was not edited takes the value that is stored now, which may be newer than the page."""
        edited = self.edited_fields()
        return self.cleaned_data | {name: self.initial[name] for name in ("yaml", "mode", "envs") if name not in edited}

    def perform(self, **values: Any) -> str:
        self.edits(self.request)
        return super().perform()

    def parse(self) -> Parsed:
        text, overrides = self._file_with_secrets()
        parsed = parse_pool_file(self.subject.name, text, FILE_NAME, overrides)
        spec, written = parsed.spec, self.outside.written
        for setting, values in self.outside.settings.items():
            if not self._is_dropped(setting.fields[0]) and setting.read(parsed.spec) == setting.read(written):
                spec = setting.write(spec, values)
        # Where a script or a variable has a secret's value, the stored file has REDACTED.
        task = spec.tasks[0]
        if self.subject.version and REDACTED in task.setup and task.setup == written.tasks[0].setup:
            task = replace(task, setup=self.subject.version.spec.tasks[0].setup)
        envs = {name: value for name, value in task.envs.items() if not (name in task.secrets and REDACTED in value)}
        workspace = None if spec.workspace == written.workspace else spec.workspace
        return replace(parsed, spec=replace(spec, tasks=(replace(task, envs=envs),), workspace=workspace))

    def draft(self, parsed: Parsed) -> Draft:
        old, mode, kept = self.subject.version, self.cleaned_data["mode"], self._kept_secrets(parsed)
        uploads = old.uploads if old else {}
        draft = draft_pool(self.caller, self.subject.name, parsed, uploads, mode, None, kept_secrets=kept)
        if (
            old
            and not are_withdrawn(old)
            and (parsed.secret_values[0] | kept).items() & versions.secrets_of(old).items()
        ):
            draft.version.secrets_from = sorted({old.author_id, *old.secrets_from})
        return draft

    def question(self, draft: Draft) -> Question | None:
        pool = require_live(self.subject)
        if _state(pool) != _state(self.subject):
            raise Conflict(f"Pool {pool} has just changed. Try again.")
        question = ask_to_apply(self.caller, pool, draft)
        return question if question.losses or self.edited_fields() else None

    def _file_with_secrets(self) -> tuple[str, Overrides]:
        """The form's file and overrides, with the version's secrets put back where the editor showed REDACTED."""
        text, overrides, version = self.cleaned_data["yaml"], self.overrides(), self.subject.version
        # The syntax of Environment cannot quote every value, such as `${A:-1}`. An unedited one is not read back.
        with suppress(SpecError):
            shown = read_env_file(self.initial["envs"].encode(), "")
            kept = {name: self.outside.envs[name] for name, value in shown.items() if overrides.envs.get(name) == value}
            overrides = replace(overrides, envs=overrides.envs | kept)
        if version is None or are_withdrawn(version):
            return text, overrides
        text, secrets = restore_secrets(text, version.yaml, version.spec, version.sealed_secrets, FILE_NAME)
        secrets = {name: value for name, value in secrets.items() if not self._is_dropped(f"secret-{name}")}
        return text, replace(overrides, secrets=secrets | overrides.secrets)

    def _kept_secrets(self, parsed: Parsed) -> dict[str, str]:
        """The values in force of the stored secrets that may be personal, if the pool is another user's.

        Its owner wrote the references and the scripts, so a new look-up would give the owner the caller's own secrets.
        """
        version = self.subject.version
        if version is None or are_withdrawn(version) or self.subject.owner_id == self.caller.user.id:
            return {}
        before, values = version.spec.tasks[0].secrets, versions.secrets_of(version)
        return {
            name: values[name]
            for name, reference in parsed.spec.tasks[0].secrets.items()
            if reference and reference == before.get(name) and not reference.startswith(SHARED_SCOPES)
        }

    def _is_dropped(self, choice: str) -> bool:
        return choice in self.cleaned_data.get("drop", ())


def _state(pool: Pool) -> object:
    return pool.version_id, pool.version and pool.version.yaml, in_force.spec_in_force(pool)


def _env_line(name: str, value: str) -> str:
    return f"{name}={value if re.fullmatch(r'[A-Za-z0-9_./:,@+=-]*', value) else json.dumps(value, ensure_ascii=False)}"
