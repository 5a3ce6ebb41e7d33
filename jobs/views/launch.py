"""The form that launches a job, or reruns an edited copy of one."""

from functools import cache
from typing import Any

from django import forms
from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from jobs.access import get_job
from jobs.actions.preview import preview
from jobs.actions.rerun import draft_rerun, flags_of, require_may_rerun, rerun
from jobs.actions.submit import Launch, draft, submit
from jobs.models import Job
from jobs.views.actions import NO_CACHE_LABEL, idempotency_key, submitted_url
from pools.access import visible_pools
from skyweb.base.errors import NotFound
from skyweb.base.web import file_editor
from skyweb.spec import MAX_JOBS, SpecError, parse
from users.access import Caller, caller_of, visible_workspaces


class LaunchForm(file_editor.FileForm):
    name = forms.CharField(required=False, max_length=255)
    num_jobs = forms.IntegerField(label="Copies", required=False, min_value=1, max_value=MAX_JOBS)
    pool = forms.ChoiceField(required=False)
    workspace = forms.ChoiceField(required=False)
    scope = forms.ChoiceField(
        label="Run again",
        required=False,
        choices=[("member", "Only this job"), ("array", "The whole array")],
        widget=forms.RadioSelect,
    )
    flags = forms.MultipleChoiceField(
        label="Flags of the original launch",
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="These override the file. Untick a flag to drop it.",
    )
    no_cache = forms.BooleanField(label=NO_CACHE_LABEL, required=False)
    file_name = forms.CharField(required=False, max_length=255, widget=forms.HiddenInput)

    def __init__(self, caller: Caller, original: Job | None, data: Any, initial: dict[str, Any]) -> None:
        super().__init__(data, initial=initial)
        flags = flags_of(original.submission) if original else {}
        self.initial["no_cache"] = bool(flags.pop("--no-cache", None))
        self.original_flags = list(flags.items())
        names = {"pool": visible_pools(caller), "workspace": visible_workspaces(caller).order_by("name")}
        choices = {field: [("", "Automatic"), *rows.values_list("name", "name")] for field, rows in names.items()}
        choices["flags"] = [(str(index), flag) for index, (flag, _) in enumerate(self.original_flags)]
        for field, options in choices.items():
            self.fields[field].choices = options  # type: ignore[attr-defined]
        self.initial["flags"] = [index for index, _ in choices["flags"]]

    def launch(self) -> Launch:
        given = self.cleaned_data
        flags: dict[str, Any] = {}
        for index in given["flags"]:
            field, key, value = self.original_flags[int(index)][1]
            flags[field] = value if key is None else flags.get(field, {}) | {key: value}
        if given["name"]:
            flags["name"] = given["name"]
        if given["no_cache"]:
            flags["no_cache"] = True
        options: dict[str, Any] = {field: given[field] or None for field in ("pool", "workspace", "num_jobs")}
        return Launch(given["yaml"], given["file_name"] or "task.yaml", self.overrides(**flags), **options)


def show(request: HttpRequest, job_id: int | None = None) -> HttpResponse:
    caller = caller_of(request)
    caller.require_member("launch jobs")
    if original := None if job_id is None else get_job(caller, job_id):
        require_may_rerun(caller, original)
    initial = _initial_from_job(original) if original else _initial_from_example(request.GET.get("example", ""))
    initial["scope"] = "array" if request.GET.get("scope") == "array" else "member"
    whole_array = request.POST.get("scope") == "array"
    form = LaunchForm(caller, original, request.POST if request.method == "POST" else None, initial)

    def check() -> dict[str, Any]:
        launch = form.launch()
        submission, _ = draft_rerun(caller, original, launch, whole_array) if original else draft(caller, launch)
        places = preview(caller, submission).tasks
        sweep = submission.sweep_values(original.rank if original else 0)
        return {"submission": submission, "places": places, "sweep": sweep, "warnings": submission.warning_texts}

    def perform() -> HttpResponse:
        launch, key = form.launch(), idempotency_key(request)
        submitted = rerun(caller, original, launch, key, whole_array) if original else submit(caller, launch, key)
        return redirect(submitted_url(submitted))

    context = {"original": original, "examples": () if original else examples()}
    return file_editor.respond(request, form, "jobs/launch.html", context, check, perform)


@cache
def examples() -> dict[str, str]:
    """The text of each example that the form can launch, by file name. It omits pool files and files with uploads."""
    found = {}
    for path in sorted((settings.APPS_DIR / "examples").glob("*.yaml")):
        try:
            spec = parse(path.read_bytes(), path.name).spec
        except SpecError:  # The example is invalid without a command-line flag, such as --env.
            continue
        if spec.kind != "pool" and not any(task.local_paths for task in spec.tasks):
            found[path.name] = path.read_text(encoding="utf-8")
    return found


def _initial_from_example(name: str) -> dict[str, Any]:
    if name and name not in examples():
        raise NotFound("There is no such example. The launch page lists them.")
    return {"yaml": examples().get(name, ""), "file_name": name}


def _initial_from_job(job: Job) -> dict[str, Any]:
    submission = job.submission
    return {
        "yaml": submission.yaml,
        "file_name": f"{job.name}.yaml",  # This keeps the job's name if its YAML has no `name`.
        "pool": submission.named_pool,
        "workspace": job.workspace.name,
        "num_jobs": submission.num_jobs if submission.num_jobs > 1 and not submission.spec.array.sweep else None,
    }
