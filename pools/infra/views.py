"""The infra page, and the form that adds or edits an infra."""

import json
from contextlib import suppress
from typing import Any

import yaml
from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pools.access import get_pool, visible_pools
from pools.infra import actions
from pools.infra.api import listing
from pools.infra.availability import available
from pools.models import Infra
from pools.providers.registry import kinds
from pools.provisioning import foreign
from skyweb.base.errors import Refused
from skyweb.base.web.forms import clean_or_refuse
from users.access import caller_of


class MapForm(forms.Form):
    pool = forms.CharField(max_length=255)
    names = forms.CharField(required=False, max_length=5000)


class OptionsForm(forms.Form):
    """A field for each option that the provider of `kind` declares."""

    name = forms.CharField(max_length=255)

    def __init__(self, kind: str, row: Infra | None, data: Any) -> None:
        super().__init__(data, initial={"name": row.name} if row else {})
        self.options = sorted(actions.options_of(kind), key=lambda option: not option.required)
        self.fields["name"].disabled = bool(row)
        for option in self.options:
            secret_help = " It is stored encrypted and never shown." + " Leave this empty to keep it." * bool(row)
            format_help = {"array": " One per line.", "object": " As YAML."}.get(
                option.type, secret_help * option.secret
            )
            common: dict[str, Any] = {"required": False, "help_text": option.help + format_help}
            value = row.options.get(option.name) if row else None
            if option.type == "boolean":
                self.fields[option.name] = forms.BooleanField(**common)
                value = option.default if value is None else value
            elif option.file or option.type in ("array", "object"):
                self.fields[option.name] = forms.CharField(widget=forms.Textarea({"rows": 4}), **common)
                value = value and (_format_list(value) if option.type == "array" else yaml.safe_dump(value))
            else:
                widget = forms.PasswordInput if option.secret else forms.TextInput
                self.fields[option.name] = forms.CharField(
                    widget=widget({"placeholder": option.default or ""}), **common
                )
            self.initial[option.name] = value

    def option_values(self) -> dict[str, Any]:
        values = ((one, self.cleaned_data[one.name]) for one in self.options)
        return {
            one.name: [_parse_list_item(line) for line in value.splitlines() if line.strip()]
            if one.type == "array"
            else value
            for one, value in values
            if value != ""
        }


def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    context = {
        "infra": listing(caller).infra,
        "foreign_machines": foreign.visible(caller),
        # Providers may be slow, so the page first shows cached stock. Only the htmx request that the page then sends
        # fetches fresh stock.
        "available": available(caller, refresh="HX-Request" in request.headers),
        "kinds": kinds(),
        "pools": visible_pools(caller),
    }
    return render(request, "pools/infra/list.html", context)


def edit(request: HttpRequest, kind: str = "", name: str = "") -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("set up infra")
    row = actions.get_infra(name) if name else None
    kind = row.kind if row else kind
    form = OptionsForm(kind, row, request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            saved = actions.save_infra(caller, kind, form.cleaned_data["name"], form.option_values(), replace=bool(row))
        except Refused as error:
            form.add_error(None, str(error))
        else:
            messages.success(request, f"Saved {saved}. Check it before a job depends on it.")
            return redirect("infra")
    if form.is_bound:  # Blank the credentials, so that a redisplayed form never contains them.
        form.data = {key: request.POST[key] for key in request.POST} | {
            one.name: "" for one in form.options if one.secret
        }
    return render(request, "pools/infra/form.html", {"form": form, "kind": kind, "row": row})


@require_POST
def check(request: HttpRequest, name: str) -> HttpResponse:
    for finding in actions.check_infra(caller_of(request), name):
        level = messages.SUCCESS if finding.ok else messages.ERROR
        messages.add_message(request, level, f"{name}, {finding.subject}: {finding.detail}")
    return redirect("infra")


@require_POST
def remove(request: HttpRequest, name: str) -> HttpResponse:
    actions.remove_infra(caller_of(request), name)
    messages.success(request, f"Removed {name}.")
    return redirect("infra")


@require_POST
def remove_foreign_machine(request: HttpRequest, name: str) -> HttpResponse:
    foreign.request_removal(caller_of(request), name)
    messages.success(request, f"Machine {name} is being removed.")
    return redirect("infra")


@require_POST
def map_pool(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("map clouds and GPU names to a pool")
    given = clean_or_refuse(MapForm(request.POST))
    actions.map_pool(caller, get_pool(caller, given["pool"]), given["names"].replace(",", " ").split())
    messages.success(request, f"Saved what pool {given['pool']} stands for.")
    return redirect("infra")


def _format_list(items: list[Any]) -> str:
    """Shows a list option with one item per line. An item that is a mapping, such as an SSH host, is shown as JSON."""
    return "\n".join(item if isinstance(item, str) else json.dumps(item) for item in items)


def _parse_list_item(line: str) -> Any:
    """Reads back one line that `_format_list` wrote."""
    with suppress(ValueError, RecursionError):
        if line.lstrip().startswith("{"):
            return json.loads(line)
    return line.strip()
