"""The forms that create an empty pool, resize one and set its shared paths. file_forms.py has those for its file."""

from typing import Any

from django import forms
from django.contrib import messages

from pools import actions
from pools.access import require_pool_owner
from pools.apply import require_live, resize_pool
from pools.models import Pool
from pools.questions import ask_to_resize
from skyweb.base.errors import Refused
from skyweb.base.web.confirmation import confirm
from skyweb.base.wording import count
from skyweb.spec.limits import MAX_WORKERS
from users.access import visible_workspaces
from users.web.action_forms import ActionForm, EditForm, text_field


class NewEmptyPool(ActionForm):
    key, title, button = "create", "New empty pool", "Create"
    name = text_field(help_text="Machines join this pool by hand.")
    workspace = forms.ChoiceField(required=False)
    created: Pool

    def prepare(self) -> None:
        names = visible_workspaces(self.caller).order_by("id").values_list("name", "name")
        self.fields["workspace"].choices = names  # type: ignore[attr-defined]

    def perform(self, **values: Any) -> str:
        self.created = actions.create_pool(self.caller, **values)
        return f"Created pool {self.created}."


class ResizePool(EditForm):
    key, title, button = "resize", "Resize", "Set the size"
    workers = forms.IntegerField(min_value=0, max_value=MAX_WORKERS, required=False)

    def prepare(self) -> None:
        require_pool_owner(self.caller, pool := self.subject)
        if pool.min_workers == pool.max_workers:
            self.initial["workers"] = pool.max_workers
        else:
            scaling = f"It scales from {pool.min_workers} to {pool.max_workers} now. A number here fixes its size."
            self.fields["workers"].help_text = scaling

    def save(self, **edits: Any) -> str:
        if (workers := edits["workers"]) is None:
            raise Refused("workers: give a number. To let the pool scale, edit its file.")
        pool = require_live(self.subject)
        if question := ask_to_resize(self.caller, pool, workers):
            confirm(self.request, question)
        for warning in resize_pool(self.caller, pool, workers):
            messages.warning(self.request, str(warning))
        return f"Resized pool {pool} to {count(workers, 'worker')}."


class SharePaths(EditForm):
    key, title, button = "share", "Shared paths", "Save the paths"
    paths = forms.CharField(
        label="Paths that are open to its jobs",
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false", "placeholder": "~/datasets:ro"}),
        help_text="One on each line. End a read-only path with `:ro`. All users' jobs can reach them.",
    )

    def prepare(self) -> None:
        self.caller.require_admin("change the paths that are open to a pool's jobs")
        self.initial["paths"] = "\n".join(self.subject.shared_paths)

    def save(self, **edits: Any) -> str:
        actions.set_shared_paths(self.caller, self.subject, filter(None, map(str.strip, edits["paths"].splitlines())))
        return "Saved the shared paths. They apply to jobs that start from now on."
