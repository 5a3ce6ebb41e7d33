"""Finds pages by their links, reads the forms that Django's test client fetched, and sends them as a browser would."""

import re
from collections import Counter
from dataclasses import dataclass, field
from html import unescape
from html.parser import HTMLParser
from urllib.parse import parse_qs, urljoin, urlsplit

from django.test import Client
from django.urls import resolve

NOT_PAGES = ("/api/", "/static/", "/sky/", "/metrics")


@dataclass
class Button:
    attributes: dict
    text: str = ""


@dataclass
class Form:
    client: Client
    page_url: str
    attributes: dict
    fields: dict = field(default_factory=dict)  # The values of each name.
    buttons: list = field(default_factory=list)
    options: dict = field(default_factory=dict)  # The values that each select offers.
    unticked: dict = field(default_factory=dict)  # The values of the checkboxes that are not ticked.
    required: set = field(default_factory=set)

    def button(self, text):
        return next((one for one in self.buttons if one.text.strip() == text), None)

    def url(self, button):
        return urljoin(self.page_url, button.attributes.get("formaction") or self.attributes.get("action", ""))

    def send(self, button=None, **changes):
        """Presses a Button, the one with that text, or the first. A change to None unticks a checkbox."""
        button = self.button(button) if isinstance(button, str) else button or self.buttons[0]
        name, value = button.attributes.get("name"), button.attributes.get("value", "")
        data = self.fields | ({name: value} if name else {}) | changes
        data = {name: value for name, value in data.items() if value is not None}
        return self.client.post(
            self.url(button), data, headers={"Referer": urljoin("http://testserver", self.page_url)}
        )


def crawl(fetch, per_route=1, prefix=""):
    """Calls `fetch(url)`, which returns HTML, on the overview and on the pages that links lead to from there."""
    queue, counts = [f"{prefix}/"], Counter()
    for url in queue:
        for link in re.findall(r'<a [^>]*?href="([^"#]+)', fetch(url)):
            parts = urlsplit(link := urljoin(url, unescape(link)))
            path = parts.path.removeprefix(prefix)
            is_admin = path.startswith("/admin/")
            if link in queue or parts.netloc or path.startswith(NOT_PAGES) or (is_admin and parts.query):
                continue
            kind = (resolve(path).route, *sorted(parse_qs(parts.query)) * (per_route > 1))
            counts[kind] += 1
            if counts[kind] <= (1 if is_admin else per_route):
                queue.append(link)


def forms_of(response):
    parser = _Parser(response.client, response.wsgi_request.get_full_path())
    parser.feed(response.text)
    return [form for form in parser.forms if form.attributes.get("method") == "post"]


def form_with(client, url, button):
    """Loads a page, and returns the form that has a button with this text. `send()` presses that button."""
    form = next(form for form in forms_of(client.get(url)) if form.button(button))
    form.buttons = [form.button(button)]
    return form


def question_of(response):
    """Returns the confirmation.Question that a response asks, or None."""
    return (response.context and not response.streaming and response.context.get("question")) or None


def agree(response):
    """Answers yes to each question, and returns the response that follows."""
    for _ in range(3):
        if question_of(response):
            response = forms_of(response)[-1].send()
    assert not question_of(response)
    return response


class _Parser(HTMLParser):
    def __init__(self, client, url):
        super().__init__()
        self.client, self.url, self.forms = client, url, []
        self.form = self.open = None  # `open` is the textarea, select or button that the parser is in.

    def handle_starttag(self, tag, attributes):
        attributes = {name: value or "" for name, value in attributes}
        name, kind = attributes.get("name"), attributes.get("type")
        if tag == "form":
            self.form = Form(self.client, self.url, attributes)
            self.forms.append(self.form)
        elif not self.form or "disabled" in attributes or kind in ("button", "file"):
            return
        elif tag == "button" or kind == "submit":
            self.form.buttons.append(Button(attributes, "" if tag == "button" else attributes.get("value", "")))
            self.open = (tag, name) if tag == "button" else None
        elif tag in ("textarea", "select"):
            self.open, self.form.fields[name] = (tag, name), [""] * (tag == "textarea")
        elif tag == "option" and self.open and "value" in attributes:
            self.form.options.setdefault(self.open[1], []).append(attributes["value"])
            if "selected" in attributes or not self.form.fields[self.open[1]]:
                self.form.fields[self.open[1]] = [attributes["value"]]
        elif tag == "input" and name:
            is_sent = kind not in ("checkbox", "radio") or "checked" in attributes
            values = (self.form.fields if is_sent else self.form.unticked).setdefault(name, [])
            values.append(attributes.get("value", "on" if kind == "checkbox" else ""))
        if self.form and "required" in attributes and name in self.form.fields:
            self.form.required.add(name)

    def handle_data(self, data):
        if self.open and self.open[0] == "button":
            self.form.buttons[-1].text += data
        elif self.open and self.open[0] == "textarea":
            self.form.fields[self.open[1]] = [data.removeprefix("\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        if tag == "form":
            self.form = None
        if self.open and tag == self.open[0]:
            self.open = None
