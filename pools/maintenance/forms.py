"""The forms that order a drain, and that change one. Their subject is a `Scope`."""

from datetime import datetime
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils import timezone

from pools.maintenance import actions
from pools.maintenance.coverage import Scope
from pools.models import Drain, Worker
from pools.models.drains import MAX_REASON
from pools.questions import ask_to_drain
from skyweb.base.database import writing
from skyweb.base.errors import Conflict
from skyweb.base.web.confirmation import confirm
from skyweb.moments import parse_moment
from users.web.action_forms import ActionForm, EditForm


class NewDrain(ActionForm):
    key = "drain"
    reason = forms.CharField(required=False, max_length=MAX_REASON, help_text="Users see it in why their jobs wait.")
    at = forms.CharField(label="When", required=False, max_length=100, widget=forms.TextInput({"placeholder": "Now"}))
    evict = forms.BooleanField(label="Stop running jobs, and queue them again", required=False, initial=True)

    def prepare(self) -> None:
        actions.require_may_drain(self.caller, scope := self.subject)
        self.title = "Drain" if scope else "Drain everything"
        self.button = f"Drain {'the worker' if isinstance(scope, Worker) else 'the pool' if scope else 'every pool'}"
        zone = timezone.get_current_timezone_name()
        self.fields["at"].help_text = f"Such as `22:00`, `+2h` or `2030-01-31 22:00`, in {zone}."

    def clean_at(self) -> datetime | None:
        text = self.cleaned_data["at"]
        try:
            return parse_moment(text, timezone.get_current_timezone(), timezone.now()) if text else None
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None

    def perform(self, **values: Any) -> str:
        with writing():
            if (question := ask_to_drain(self.caller, self.subject, **values)).losses:
                confirm(self.request, question)
            return actions.drain(self.caller, self.subject, **values)


class ChangeDrain(EditForm, NewDrain):
    key = "change-drain"

    def prepare(self) -> None:
        super().prepare()
        self.title, self.button = "Change the drain", "Save the drain"
        drain = self._stored()
        at = "" if drain.in_force else f"{timezone.localtime(drain.starts_at):%Y-%m-%d %H:%M:%S}".removesuffix(":00")
        self.initial.update({"reason": drain.reason, "at": at, "evict": drain.evict})

    def save(self, **edits: Any) -> str:
        drain = self._stored()
        at = drain.starts_at if not drain.in_force and drain.starts_at > timezone.now() else None
        terms: dict[str, Any] = {"reason": drain.reason, "at": at, "evict": drain.evict} | edits
        # The form showed the reason, so replacing that needs no question.
        if (question := ask_to_drain(self.caller, self.subject, terms["evict"], drain.reason, terms["at"])).losses:
            confirm(self.request, question)
        return actions.drain(self.caller, self.subject, **terms)

    def _stored(self) -> Drain:
        if drain := actions.own_drain(self.subject):
            return drain
        raise Conflict("Nothing was changed: the drain has been lifted since you opened the page.")


def drain_form(request: HttpRequest, scope: Scope) -> NewDrain:
    """The form that was sent, or else the one that suits the scope. Its drain may be newer than the page."""
    sent = {form.key: form for form in (NewDrain, ChangeDrain)}.get(request.POST.get("form", ""))
    return (sent or (ChangeDrain if actions.own_drain(scope) else NewDrain))(request, scope)
