"""What forms.js and app.js do on every page: Back, lost replies, a lost connection, questions and time zones."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
JOB_PAGE = re.compile(r"/jobs/\d+/$")
SEND = "([body, headers]) => fetch('?again', { method: 'POST', body, headers }).then(() => {})"


def launch(page, text="run: 'true'"):
    page.fill("#id_yaml", text)
    page.get_by_role("button", name="Launch").dblclick()
    page.wait_for_url(JOB_PAGE)
    return int(page.url.split("/")[-2])


def named(server, name):
    return [job["job_id"] for job in server.api("GET", "/jobs", name=name)["jobs"]]


@pytest.mark.parametrize("page_cache", [False, True])
def test_after_back_a_click_is_a_new_one_and_a_list_has_its_filters(browse, server, page_cache):
    page, name = browse(server, page_cache=page_cache), f"back{page_cache:d}"
    page.goto("/launch/")
    first = launch(page, f"name: {name}\nrun: 'true'")
    page.go_back()
    assert page.was_restored() == page_cache
    second = launch(page, f"name: {name}\nrun: 'true'")
    assert named(server, name) == [second, first]

    page.goto("/jobs/")
    page.get_by_label("Search").fill(name)
    expect(page).to_have_url(re.compile(name))
    page.refresh()
    page.click(f"#link-{first}")
    page.wait_for_url(JOB_PAGE)
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value(name)
    expect(page.locator("#rows tr")).to_have_count(2)


def test_a_lost_reply_is_reported_and_the_next_click_launches_nothing_more(page, server):
    def lose_the_reply(route):
        page.evaluate(SEND, [route.request.post_data, route.request.headers])
        route.abort()

    page.expected_errors += ["ERR_FAILED", "htmx:"]
    page.goto("/launch/")
    page.fill("#id_yaml", "name: lost-reply\nrun: 'true'")
    expect(page.locator("#check-result .good")).to_be_visible()
    page.route("/launch/", lose_the_reply, times=1)
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#refusal")).to_contain_text("may not have been done")
    assert len(named(server, "lost-reply")) == 1
    assert [launch(page, "name: lost-reply\nrun: 'true'")] == named(server, "lost-reply")


def test_a_page_with_nothing_live_says_when_the_connection_is_lost_and_back(page):
    page.expected_errors += ["ERR_INTERNET_DISCONNECTED", "htmx:"]
    page.goto("/launch/")
    page.context.set_offline(True)
    page.fill("#id_yaml", "rum: 'true'")
    page.evaluate("checkServer()")
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("#check-result")).to_contain_text("unknown key")


def test_the_live_check_does_not_overwrite_a_refusal(page):
    page.clock.install()
    page.goto("/launch/")
    page.fill("#id_yaml", "run: 'true'")
    page.get_by_label("Name").fill("not a name!")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_be_focused()
    checks = []
    page.on("request", lambda request: request.method == "POST" and checks.append(request))
    page.clock.run_for(1000)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Refused.*\sName: not a name!", re.S))
    assert not checks


def test_a_question_is_answered_by_keyboard_and_times_are_in_the_readers_zone(browse, server):
    page = browse(server, timezone_id="Asia/Tokyo", locale="en-US")
    server.api("POST", "/tokens", {"name": "by keyboard"})
    page.goto("/tokens/")
    row = page.get_by_role("row", name="by keyboard")
    expect(row.locator("time").first).to_have_attribute("title", re.compile(r"\d\d:\d\d:\d\d GMT\+9"))
    for answer, rows_left in ((["Escape"], 1), (["Enter"], 1), (["Shift+Tab", "Enter"], 0)):
        row.get_by_role("button", name="Revoke").press("Enter")
        expect(page.get_by_role("button", name="Go back")).to_be_focused()
        page.audit()
        for key in answer:
            page.keyboard.press(key)
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(row).to_have_count(rows_left)
    page.goto("/admin/users/token/")
    expect(page.locator(".field-created_at").first).to_contain_text("JST")
