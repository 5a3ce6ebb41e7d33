"""The pieces that all forms share. tests/test_pages.py checks that every page uses them."""

import pytest
from django import forms
from django.test import RequestFactory

from skyweb.base.web.confirmation import Question, Unconfirmed, ask, confirm
from skyweb.base.web.forms import with_labels
from skyweb.base.web.template_filters import html_with_code, with_code


class Launch(forms.Form):
    num_jobs = forms.IntegerField(label="Copies")
    envs = forms.CharField(label="Environment")
    name = forms.CharField()


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("num_jobs is 3. Drop `--name`.", "“Copies” is 3. Drop “Name”."),
        ("pass --env LR=VALUE", "pass `LR=VALUE` under “Environment”"),
        ("Run `skyweb jobs launch --name a`, not '--name', --force or a/num_jobs", None),
    ],
)
def test_flags_become_labels_except_in_quotes(message, shown):
    assert with_labels(Launch(), message) == (shown or message)


def test_code_and_times_are_marked_up_only_in_text():
    assert with_code("`<b>` at 2030-01-31 22:00 UTC").startswith(
        '<code>&lt;b&gt;</code> at <time datetime="2030-01-31T22'
    )
    untouched = '<a title="`a`">2030-13-45 22:00 UTC</a><pre>`b`</pre><textarea>`c`</textarea>'
    assert html_with_code(untouched) == untouched


def test_an_answer_holds_only_while_the_losses_are_the_same():
    asked = Question("Remove it?", "Remove", ["Volume a is lost."], ["2 jobs run."])
    request = RequestFactory().post("/", {"confirmed": asked.answer}, headers={"HX-Request": "true"})
    confirm(request, Question("Remove it?", "Remove", asked.losses, ["3 jobs run."]))
    with pytest.raises(Unconfirmed) as raised:
        confirm(request, Question("Remove it?", "Remove", [*asked.losses, "Volume b is lost."]))
    assert "has changed since you were asked" in ask(request, raised.value.question, "/").text
