"""Asks the user before a change that loses something. The dashboard and Django admin ask in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.crypto import salted_hmac

from skyweb.base.web.admin import is_admin_page

ANSWER = "confirmed"  # The POST field that holds the answers.
FORM_PAGE = "form_page"  # The POST field that holds the address of the page whose form led to the question.


@dataclass(frozen=True)
class Question:
    title: str  # Such as "Delete volume data?"
    button: str
    losses: Sequence[str] = ()  # Sentences. If they change before the user agrees, the user is asked again.
    notes: Sequence[str] = ()  # Sentences that may change meanwhile, such as a count of running jobs.
    fields: Mapping[str, str] = field(default_factory=dict)  # More POST fields to send with the answer.

    @property
    def answer(self) -> str:
        return ".".join(salted_hmac("question", repr(one)).hexdigest()[:16] for one in (self.title, list(self.losses)))


class Unconfirmed(Exception):
    """PageMiddleware catches this, and asks the question."""

    def __init__(self, question: Question) -> None:
        self.question = question


def confirm(request: HttpRequest, question: Question) -> None:
    """Returns only if the user has agreed to this very question. Check the user's rights before calling it."""
    if question.answer not in request.POST.getlist(ANSWER):
        raise Unconfirmed(question)


def ask(request: HttpRequest, question: Question, form_page: str) -> HttpResponse:
    """Renders a form that repeats the request with the answer. forms.js shows it as a dialog."""
    replaced = {"csrfmiddlewaretoken", FORM_PAGE, *question.fields}
    sent = [(name, value) for name, values in request.POST.lists() for value in values if name not in replaced]
    title_digest = question.answer.partition(".")[0]
    context = {
        "question": question,
        "fields": [*sent, *question.fields.items(), (ANSWER, question.answer), (FORM_PAGE, form_page)],
        "has_changed": any(answer.startswith(title_digest) for answer in request.POST.getlist(ANSWER)),
    }
    if "HX-Request" in request.headers:
        response = render(request, "partials/question.html", context)
        response["HX-Retarget"], response["HX-Reswap"], response["HX-Reselect"] = "#question", "innerHTML", "form"
        return response
    context["back"] = form_page
    if is_admin_page(request):
        return render(request, "admin/question.html", context | admin.site.each_context(request))
    return render(request, "question.html", context)
