"""The log viewer on the job page."""

import re

import pytest
from playwright.sync_api import expect

from jobs.logs import screen
from tests.support.harness import eventually

ROWS = "[data-part=rows] > div"
MAX_ROWS = 3000
SHOW = """async ([pieces]) => {
    const { Screen, nodesOf } = await import(new URL("../static/skyweb/terminal.js", location));
    const screen = new Screen(0);
    for (const piece of pieces) screen.write(new Uint8Array(piece));
    return screen.rows.map((row) => nodesOf(row).map((node) => node.outerHTML ?? node).join(""));
}"""
DRAWN = {
    "10%\r55%\r100%\ndone\r\n": ["100%", "done"],
    "long line\rshort\n": ["shortline"],
    "long line\r\x1b[Kshort\n": ["short"],
    "abc\b\bX\n": ["aXc"],
    "outer 1\ninner 1\x1b[A\router 2\n\rinner 2": ["outer 2", "inner 2"],
    "a\nb\n\x1b[2A\x1b[2Kc\n\x1b[2Kd\n": ["c", "d", ""],
    "\x1b[1;31mé\nx\x1b(B\x1b[m!": [
        f'<span style="color: var(--ansi-1); font-weight: bold;">{text}</span>{after}' for text, after in ("é ", "x!")
    ],
    "\x1b[38;5;196ma\x1b[38;2;1;2;3mb": [
        '<span style="color: rgb(255, 0, 0);">a</span><span style="color: rgb(1, 2, 3);">b</span>'
    ],
    "\x1b[44ma": ['<span style="color: black; background-color: var(--ansi-4);">a</span>'],
    "\x1b]8;;http://example.test\x1b\\link\x1b]8;;\x1b\\\x1b[?25l\0\n": ["link"],
}


def numbers(page):
    return [int(text) for text in page.locator(ROWS).all_text_contents()]


def is_unbroken(run):
    return run == list(range(run[0], run[0] + len(run)))


def waits_for(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"


@pytest.mark.slow
def test_output_is_drawn_as_a_terminal_would_however_it_is_split(page):
    page.goto("/launch/")
    for output, rows in DRAWN.items():
        whole = list(output.encode())
        for pieces in ([whole], [[byte] for byte in whole]):
            assert page.evaluate(SHOW, [pieces]) == [row.rstrip() for row in rows], (output, len(pieces))
        if not re.search(r"\[\d*A", output):  # The search does not follow the cursor to other rows.
            texts = [re.sub("<[^>]*>", "", row).rstrip() for row in rows]
            assert screen.draw(output.encode()).decode().splitlines() == texts


@pytest.mark.slow
def test_a_long_log_opens_at_its_end_and_every_part_can_be_reached(page, server):
    job_id = server.until(server.launch("run: seq 500000"))["job_id"]
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS).last).to_have_text("500000")
    expect(page.locator(ROWS).last).to_be_in_viewport()
    for _ in range(2):
        first = numbers(page)[0]
        page.locator("[data-part=earlier]").click()
        expect(page.locator(ROWS).first).not_to_have_text(str(first))
    earlier = numbers(page)
    assert is_unbroken(earlier) and first in earlier and len(earlier) <= MAX_ROWS
    page.locator("[data-part=later]").click()
    expect(page.locator(ROWS).last).not_to_have_text(str(earlier[-1]))
    assert is_unbroken(numbers(page))

    page.locator("[type=search]").fill("54321")
    page.keyboard.press("Enter")
    expect(page.locator("[data-part=found]")).to_have_text("5 matching lines")
    page.locator(".matches a").nth(1).click()
    expect(page.locator(".marked")).to_have_text("154321")
    page.reload()  # The address is now a link to that line.
    expect(page.locator(".marked")).to_have_text("154321")
    expect(page.locator(".marked")).to_be_in_viewport()
    page.locator("[data-part=top]").click()
    expect(page.locator(ROWS).first).to_have_text("1")
    page.locator("[data-part=follow]").click()
    expect(page.locator(ROWS).last).to_have_text("500000")
    page.goto("about:blank")  # Thousands of rows are slow to audit.


@pytest.mark.slow
def test_pausing_holds_still_and_following_catches_up(page, server, scratch):
    job_id = server.launch(f"run: seq 3; {waits_for(scratch / 'go')}; seq 4 6; sleep 600")
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_count(3)
    page.get_by_role("button", name="Pause").click()
    (scratch / "go").touch()
    expect(page.locator("#log-choice")).to_contain_text(re.compile(r"12\sbytes"))
    assert numbers(page) == [1, 2, 3]
    page.get_by_role("button", name="Follow").click()
    expect(page.locator(ROWS)).to_have_text(list("123456"))
    server.api("POST", "/jobs/cancel", {"job_ids": [job_id]})


@pytest.mark.slow
def test_a_member_sees_their_log_until_signed_out(browse, server):
    """A user who is not an admin can view and download a log. A user without access sees a refusal, not a blank."""
    server.api("POST", "/users", {"username": "reader", "password": "a long pass phrase", "role": "user"})
    job_id = server.until(server.launch("run: echo hi"))["job_id"]
    page = browse(server, user="reader")
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_text(["hi"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "hi\n"
    page.expected_errors += ["WebSocket", "401"]
    page.context.clear_cookies()
    page.locator("[data-part=follow]").click()
    expect(page.get_by_role("alert")).to_contain_text("The log cannot be read. You are signed out.")


@pytest.mark.slow
def test_it_moves_on_to_each_new_stage_and_can_go_back(page, server, scratch):
    stages = [f"name: one\nrun: echo A; {waits_for(scratch / 'go')}\n", "name: two\nrun: echo B\n"]
    job_id = server.launch("---\n".join(stages))
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_text(["A"])
    (scratch / "go").touch()
    expect(page.locator(ROWS)).to_have_text(["B"])
    page.get_by_label("Stage, attempt and node").select_option(label="one · attempt 1")
    expect(page.locator(ROWS)).to_have_text(["A"])


@pytest.mark.slow
def test_it_resumes_after_a_server_restart_with_no_gap_or_repeat(browse, deployment, scratch):
    deployment.apart().agent("box")
    job_id = deployment.launch(f"run: seq 5; {waits_for(scratch / 'go')}; seq 6 10; sleep 600")
    page = browse(deployment)
    page.expected_errors += ["ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "502", "WebSocket", "htmx:"]
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_count(5)
    deployment.kill("web")
    (scratch / "go").touch()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    expect(page.locator("#offline")).to_be_visible()
    deployment.restart("web")
    expect(page.locator(ROWS)).to_have_text([str(number) for number in range(1, 11)])
    expect(page.locator("#offline")).to_be_hidden()


@pytest.mark.slow
def test_the_page_stays_small_while_a_job_floods_it(page, server, scratch):
    job_id = server.launch(f"run: echo 0; {waits_for(scratch / 'go')}; seq 5000000")
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_count(1)
    page.evaluate(
        """() => new MutationObserver(([{ target }]) => {
            window.most = Math.max(window.most ?? 0, target.childElementCount);
        }).observe(document.querySelector("[data-part=rows]"), { childList: true })"""
    )
    (scratch / "go").touch()
    expect(page.locator(ROWS).last).to_have_text("5000000")
    assert is_unbroken(numbers(page)) and page.evaluate("most") <= MAX_ROWS
    page.goto("about:blank")


@pytest.mark.slow
def test_a_gigabyte_with_no_newline_opens_at_its_end(browse, deployment):
    job_id = deployment.up().launch("run: printf start")
    deployment.until(job_id)
    [log] = deployment.home.glob("logs/*/*.log")
    with log.open("r+b") as file:
        file.seek(1 << 30)  # The file is sparse, so it uses no disk space.
        file.write(b"x" * 1_000_000 + b"the end")
    page, received = browse(deployment), []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(len(frame))))
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator("[data-part=rows]")).to_contain_text("the end")
    assert sum(received) < 300_000


def allow_page_cache(route):
    """Chromium keeps no page with `no-store` in its page cache, but other browsers may."""
    reply = route.fetch()
    route.fulfill(response=reply, headers=reply.headers | {"cache-control": "private"})


@pytest.mark.slow
@pytest.mark.parametrize("page_cache", [False, True])
def test_after_back_the_menu_names_the_log_shown_and_it_is_followed(browse, server, scratch, page_cache):
    last = f"name: two\nrun: echo B; {waits_for(scratch / 'go')}; echo C; sleep 600\n"
    job_id = server.launch(f"name: one\nrun: echo A\n---\n{last}")
    # A page whose reply the test rewrites does not count as local, so it needs this permission to open its socket.
    page = browse(server, page_cache=page_cache, permissions=["local-network-access"], ignore_https_errors=True)
    if page_cache:
        page.route(f"/jobs/{job_id}/", allow_page_cache)
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_text(["B"])
    page.get_by_label("Stage, attempt and node").select_option(label="one · attempt 1")
    expect(page.locator(ROWS)).to_have_text(["A"])
    page.go_back()
    assert page.was_restored() == page_cache
    (scratch / "go").touch()
    eventually(lambda: page.evaluate("document.querySelector('[data-part=rows]').textContent") == "BC")
    assert page.evaluate("document.querySelector('[data-part=state]').textContent") == "Following"
    assert page.evaluate("document.querySelector('#log-select').selectedOptions[0].text") == "Latest: two · attempt 1"
    server.api("POST", "/jobs/cancel", {"job_ids": [job_id]})


@pytest.mark.slow
def test_a_match_is_highlighted_and_a_line_linked_by_keyboard_even_without_a_socket(page, server):
    job_id = server.until(server.launch(r"run: printf 'one\n\033[31mErr\033[0mor here\nthree\n'"))["job_id"]
    page.route_web_socket(re.compile("logs"), lambda socket: socket.close())
    page.goto(f"/jobs/{job_id}/")
    expect(page.locator(ROWS)).to_have_text(["one", "Error here", "three"])
    expect(page.locator("[data-part=state]")).to_contain_text("connection is lost")
    page.locator("[type=search]").fill("error")
    page.keyboard.press("Enter")
    page.locator(".matches a").press("Enter")
    expect(page.locator(".marked")).to_have_text("Error here")
    assert page.evaluate("[...CSS.highlights.get('match')].map(String)") == ["Error", "Error"]
    page.locator("[data-part=pane]").press("Shift+ArrowDown")
    expect(page.locator(".marked")).to_have_text("three")
    expect(page).to_have_url(re.compile("#at-24$"))
