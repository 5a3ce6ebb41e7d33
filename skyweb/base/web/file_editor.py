"""The form for editing a task or pool file, which is checked on the server as the user types."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from skyweb.base.errors import Refused, TooLarge
from skyweb.base.web.forms import add_refusal, field_named, with_labels
from skyweb.spec import MAX_FILE_BYTES, Overrides, Problem, SpecError, decode_text, read_env_file

PLACEHOLDER = "resources:\n  cpus: 1\n\nrun: |\n  echo 'Paste or type a SkyPilot file here.'"
FILE_ATTRS = {"rows": 18, "wrap": "off", "spellcheck": "false", "autocapitalize": "off", "placeholder": PLACEHOLDER}
VARIABLES_ATTRS = {"rows": 2, "spellcheck": "false", "autocomplete": "off", "placeholder": "NAME=value"}


class VariablesForm(forms.Form):
    envs = forms.CharField(label="Environment", required=False, widget=forms.Textarea(VARIABLES_ATTRS))
    secrets = forms.CharField(
        required=False, widget=forms.Textarea(VARIABLES_ATTRS), help_text="Stored encrypted, and masked in the log."
    )

    def overrides(self, **others: Any) -> Overrides:
        """Returns the Overrides in `others`, plus the form's variables and secrets, which take precedence."""
        envs, secrets = (
            read_env_file(self.cleaned_data[name].encode(), str(self[name].label)) for name in ("envs", "secrets")
        )
        base = Overrides(**others)
        return replace(base, envs=base.envs | envs, secrets=secrets)


class FileForm(VariablesForm):
    yaml = forms.CharField(
        label="File",
        strip=False,
        required=False,  # For an empty file, the parser's message is more helpful than Django's.
        widget=forms.Textarea(FILE_ATTRS),
    )


def respond(
    request: HttpRequest,
    form: FileForm,
    template: str,
    context: dict[str, Any],
    check: Callable[[], dict[str, Any]],
    perform: Callable[[], HttpResponse],
) -> HttpResponse:
    """Shows the editor, or handles its POST.

    A POST with the field `check` calls `check`, which returns template context that describes what would happen.
    Any other POST calls `perform`. If either raises, the editor shows the problems and keeps the user's text.
    """
    result: dict[str, Any] = {}
    checking = "check" in request.POST
    try:
        if form.is_valid():
            if not checking:
                return perform()
            result = check() if form.cleaned_data["yaml"].strip() else {}
    except SpecError as error:
        result = {"problems": [_in_form_words(form, problem) for problem in error.problems]}
    except Refused as error:
        add_refusal(form, error)
    result["warnings"] = [with_labels(form, str(warning)) for warning in result.get("warnings", ())]
    response = render(request, template, context | result | {"form": form, "refused": form.is_bound and not checking})
    response["Cache-Control"] = "private, no-cache"  # With `no-store`, Back would lose what the user has typed.
    return response


def _in_form_words(form: FileForm, problem: Problem) -> Problem:
    """A problem that is not in the file gets its field's label as its `file`, and no line."""
    problem = replace(problem, message=with_labels(form, problem.message))
    if problem.file in (form["envs"].label, form["secrets"].label):
        return replace(problem, file=f"{problem.file}, line {problem.line}", line=None)
    flag, _, key = problem.field.partition(" ")
    if not problem.line and flag.startswith("--") and (name := field_named(form, flag)):
        return replace(problem, file=str(form[name].label), field=key)
    return replace(problem, file="")


@require_POST
def read_file(request: HttpRequest) -> HttpResponse:
    """Returns an uploaded file's text. The server decodes it, so that the editor accepts the same files as the CLI."""
    if not (file := request.FILES.get("file")):
        raise Refused("Choose a file.")
    if (file.size or 0) > MAX_FILE_BYTES:
        raise TooLarge(f"{file.name}: the file is over {MAX_FILE_BYTES:,} bytes; move code and data to the workdir.")
    return JsonResponse({"name": file.name, "text": decode_text(file.read(), file.name or "file")})
