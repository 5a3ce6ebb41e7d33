"""The form in which a task or pool file is typed. It is checked as the user types, and a refusal loses nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from skyweb.base.errors import Refused, TooLarge
from skyweb.spec import MAX_FILE_BYTES, Overrides, Problem, SpecError, decode_text, read_env_file

EXAMPLE = "resources:\n  cpus: 1\n\nrun: |\n  echo 'Paste or type a SkyPilot file here.'"
FILE = {"rows": 18, "wrap": "off", "spellcheck": "false", "autocapitalize": "off", "placeholder": EXAMPLE}
VARIABLES = {"rows": 2, "spellcheck": "false", "autocomplete": "off", "placeholder": "NAME=value"}


class FileForm(forms.Form):
    yaml = forms.CharField(
        label="File",
        strip=False,
        required=False,  # The parser has more to say about an empty file.
        widget=forms.Textarea(FILE),
    )
    envs = forms.CharField(label="Environment", required=False, widget=forms.Textarea(VARIABLES))
    secrets = forms.CharField(
        required=False, widget=forms.Textarea(VARIABLES), help_text="Stored encrypted, and masked in the log."
    )

    def overrides(self, **others: Any) -> Overrides:
        """What is typed beside the file beats `others`."""
        envs, secrets = (
            read_env_file(self.cleaned_data[name].encode(), str(self[name].label)) for name in ("envs", "secrets")
        )
        base = Overrides(**others)
        return replace(base, envs=base.envs | envs, secrets=secrets)


def respond(
    request: HttpRequest,
    form: FileForm,
    template: str,
    context: dict[str, Any],
    check: Callable[[], dict[str, Any]],
    send: Callable[[], HttpResponse],
) -> HttpResponse:
    """`check` gives the context that says what would happen; `send` makes it happen. Either may refuse."""
    verdict: dict[str, Any] = {}
    checking = "check" in request.POST
    try:
        if form.is_valid():
            if not checking:
                return send()
            verdict = check() if form.cleaned_data["yaml"].strip() else {}
        elif form.is_bound:
            verdict = {
                "problems": [Problem(str(one[0]), field=str(form[name].label)) for name, one in form.errors.items()]
            }
    except SpecError as error:
        verdict = {"problems": error.problems}
    except Refused as error:
        verdict = {"problems": [Problem(str(error))]}
    variable_fields = [form[name].label for name in ("envs", "secrets")]
    shown = {"form": form, "refused": form.is_bound and not checking, "variable_fields": variable_fields}
    return render(request, template, context | verdict | shown)


@require_POST
def read_file(request: HttpRequest) -> HttpResponse:
    """An uploaded file's text. It is decoded here so that the page reads a file just as the command line does."""
    if not (file := request.FILES.get("file")):
        raise Refused("Choose a file.")
    if (file.size or 0) > MAX_FILE_BYTES:
        raise TooLarge(f"{file.name}: the file is over {MAX_FILE_BYTES:,} bytes; move code and data to the workdir.")
    return JsonResponse({"name": file.name, "text": decode_text(file.read(), file.name or "file")})
