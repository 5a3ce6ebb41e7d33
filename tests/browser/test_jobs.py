"""Launching, listing and changing jobs in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.harness import eventually

MARKUP = "<img src=x onerror=alert(1)>"
TRAINING = """\
name: first-try
envs:
  LR: "0.1"
run: |
  echo "training with $LR"
  sleep 600
"""


def job_id_of(page):
    return int(re.search(r"/jobs/(\d+)/", page.url)[1])


@pytest.mark.slow
def test_a_researchers_day(browse, server, scratch):
    """Sign in, launch, watch the log, cancel, fix and rerun, retry a sweep's failures, and drain a worker."""
    server.api("POST", "/users", {"username": "lead", "password": "a long pass phrase", "role": "admin"})
    page = browse(server, user=None)
    page.goto("/launch/")
    page.get_by_label("Username").fill("lead")
    page.get_by_label("Password").fill("a long pass phrase")
    page.get_by_role("button", name="Sign in").click()

    editor, log = page.get_by_label("File", exact=True), page.get_by_role("region", name="Output")
    editor.fill(TRAINING)
    expect(page.locator("#check-result")).to_contain_text("first-try would run on pool default")
    page.get_by_role("button", name="Launch").click()
    expect(log).to_contain_text("training with 0.1")
    first = job_id_of(page)
    page.get_by_role("button", name="Cancel").click()
    page.locator("#confirm").click()
    expect(page.locator("#status")).to_have_text("Cancelled")
    page.audit()

    page.get_by_role("link", name="Edit and rerun").click()
    expect(editor).to_have_value(TRAINING)
    editor.fill(TRAINING.replace("0.1", "0.01").replace("sleep 600", "true"))
    page.get_by_role("button", name="Launch").click()
    expect(log).to_contain_text("training with 0.01")
    expect(page.locator("#status")).to_have_text("Succeeded")
    expect(page.locator("#facts").get_by_role("link", name=f"job {first}")).to_be_visible()

    page.goto("/launch/")
    editor.fill(
        f"name: seeds\nconfig: {{skyweb: {{sweep: {{SEED: [1, 2, 3]}}}}}}\nrun: test $SEED = 1 -o -e {scratch}/ok"
    )
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#array")).to_contain_text("1 succeeded · 2 failed")
    page.audit()
    (scratch / "ok").touch()
    page.get_by_role("button", name="Retry the 2 that did not succeed").click()
    expect(page.locator("#array")).to_contain_text("3 succeeded")
    expect(page.locator(".members a")).to_have_text([re.compile(f"SEED={seed}") for seed in "123"])

    server.api("POST", "/pools", {"name": "lab"})
    server.agent("bench", "--gpus=L4:1", pool="lab")
    page.get_by_role("link", name="Pools").click()
    page.audit()
    page.get_by_role("link", name="bench").click()
    page.get_by_text("Drain", exact=True).click()
    page.get_by_label("Reason").fill("new disks")
    server.api("POST", "/pools/lab/workers/bench/drain", {})  # The refresh that shows this keeps the open form.
    expect(page.locator("#drains")).to_be_visible()
    page.get_by_role("button", name="Drain the worker").click()
    expect(page.locator("#status")).to_have_text("Drained")
    expect(page.locator("#drains")).to_contain_text("new disks")
    page.audit()
    page.goto("about:blank")  # The page would refresh a pool that is gone.
    server.api("DELETE", "/pools/lab")


@pytest.mark.slow
def test_ticked_failures_are_retried_with_their_code(page, server, scratch):
    """Three failed jobs are ticked and rerun: three new jobs with the same file and code, each linked to its own."""
    (scratch / "code.sh").write_text("echo the same code; exit 1")
    launch = ["jobs", "launch", "-d", "-n", "doomed", "--workdir", scratch, "bash code.sh"]
    originals = [int(server.cli(*launch, check=True).stdout) for _ in range(3)]
    files = [server.until(job_id, "FAILED")["yaml"] for job_id in originals]
    (scratch / "code.sh").unlink()

    page.goto("/jobs/")
    page.get_by_label("Search by name or id").fill("doomed")
    expect(page).to_have_url(re.compile(r"/jobs/\?search=doomed$"))
    page.get_by_label("Tick all").check()
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("Retrying as jobs")).to_be_visible()
    made = [server.until(job["job_id"]) for job in server.api("GET", "/jobs", name="doomed")["jobs"][2::-1]]
    assert [(job["retry_of"], job["yaml"]) for job in made] == list(zip(originals, files, strict=True))
    assert {server.log(job["job_id"]) for job in made} == {"the same code\n"}


@pytest.mark.slow
def test_a_refresh_just_after_a_row_opens_keeps_it_open(page, server):
    array = server.api("POST", "/jobs", {"yaml": "name: just-opened\nrun: 'true'", "num_jobs": 2})["array"]
    page.goto("/jobs/?search=just-opened")
    refreshed_url = page.evaluate(
        """(opener) => new Promise((done) => {
            const refresh = () => {
                document.addEventListener("htmx:beforeRequest", ({ detail }) => done(detail.pathInfo.requestPath));
                refreshLiveElements();
            };
            document.addEventListener("htmx:afterSwap", () => setTimeout(refresh), { once: true });
            document.getElementById(opener).click();
        })""",
        f"open-{array}",
    )
    assert f"open={array}" in refreshed_url


@pytest.mark.slow
def test_a_refresh_keeps_ticks_focus_scroll_and_open_rows_and_a_refusal_keeps_ticks(browse, server):
    blocker = server.launch("name: steady-blocker\nrun: sleep 600")
    array = server.api("POST", "/jobs", {"yaml": "name: steady\nrun: a", "num_jobs": 2, "after": [blocker]})["array"]
    waiting = [server.launch("name: steady\nrun: a", after=[blocker]) for _ in range(12)]
    page = browse(server, viewport={"width": 1000, "height": 300})
    page.goto("/jobs/?status=pending&search=steady")
    page.locator(f"#open-{array}").click()
    expect(page.locator(".members a")).to_have_count(2)
    leaving, focused = (page.get_by_label(f"Tick {job_id}", exact=True) for job_id in waiting[:2])
    leaving.check()
    focused.check()
    place = focused.bounding_box()["y"]

    newest = server.launch("name: steady\nrun: a", after=[blocker])
    page.refresh()
    expect(page.locator(f"#row-{newest}")).to_be_attached()
    expect(focused).to_be_checked()
    expect(focused).to_be_focused()
    expect(page.locator(".members a")).to_have_count(2)
    assert focused.bounding_box()["y"] == pytest.approx(place, abs=2)

    server.api("POST", "/jobs/cancel", {"job_ids": waiting[:1]})
    page.refresh()
    expect(leaving).to_have_count(0)

    page.expected_errors.append("409")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#refusal")).to_contain_text(f"job {waiting[1]} is not failed")
    expect(focused).to_be_checked()
    page.get_by_role("button", name="Cancel").click()
    page.locator("#confirm").click()
    expect(page.get_by_text(f"Cancelling job {waiting[1]}.")).to_be_visible()
    server.api("POST", "/jobs/cancel", {"job_ids": [blocker]})


@pytest.mark.slow
@pytest.mark.parametrize("page_cache", [False, True])
def test_after_back_buttons_act_anew_and_the_filters_are_those_of_the_rows(browse, server, page_cache):
    page, name = browse(server, page_cache=page_cache), f"back-{page_cache}".lower()
    job_page = re.compile(r"/jobs/\d+/$")

    def click(button):
        before = page.url
        page.get_by_role("button", name=button, exact=True).click()
        page.wait_for_url(lambda url: url != before and job_page.search(url))
        return job_id_of(page)

    page.goto("/launch/")
    page.get_by_label("File", exact=True).fill(f"name: {name}\nrun: exit 1")
    first = click("Launch")
    page.go_back()
    expect(page.get_by_label("File", exact=True)).to_have_value(f"name: {name}\nrun: exit 1")
    assert click("Launch") > first

    server.until(first, "FAILED")
    page.goto(f"/jobs/{first}/")
    retried = click("Retry")
    page.go_back()
    if page.was_restored():
        page.expected_errors.append("409")
        page.get_by_role("button", name="Retry", exact=True).click()
    expect(page.get_by_text(re.compile(f"(been retried, as|Latest try:) job {retried}"))).to_be_visible()

    page.goto("/jobs/?since=1h")
    search = page.get_by_label("Search by name or id")
    search.fill(f"#{first}")
    expect(page.locator("#rows tr")).to_have_count(1)
    page.locator(f"#link-{first}").click()
    page.wait_for_url(job_page)
    page.go_back()
    expect(search).to_have_value(f"#{first}")
    expect(page.get_by_label("Submitted")).to_have_value("1h")
    expect(page.locator("#rows tr")).to_have_count(1)


@pytest.mark.slow
def test_the_form_marks_the_line_and_loses_nothing(page, server):
    text = "name: x\nresources:\n  cpus 2\n  memory: 4\n"
    page.goto("/launch/")
    upload = {"name": "task.yaml", "mimeType": "text/yaml", "buffer": text.replace("\n", "\r\n").encode("utf-16")}
    page.get_by_label("Open a file").set_input_files(upload)
    expect(page.locator(".editor mark")).to_have_text("3")
    # The check that follows typing would otherwise replace the refusal.
    with page.expect_response(lambda reply: "typed" in (reply.request.post_data or "")):
        page.get_by_label("Secrets").fill("KEY=typed")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#check-result")).to_contain_text("Refused, and nothing was changed")
    page.get_by_role("link", name="Line 3").click()
    assert page.evaluate("id_yaml.value.slice(0, id_yaml.selectionStart).split('\\n').length") == 3

    page.expected_errors.append("ERR_INTERNET_DISCONNECTED|htmx:")
    page.context.set_offline(True)
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_text("The connection to the server is lost")).to_be_visible()
    expect(page.get_by_label("File", exact=True)).to_have_value(text)
    expect(page.get_by_label("Secrets")).to_have_value("KEY=typed")


def test_markup_stays_text(page, server):
    file = f"""
        envs: {{NOTE: '{MARKUP}'}}
        resources: {{labels: {{note: '{MARKUP}'}}}}
        config: {{skyweb: {{sweep: {{CASE: ['{MARKUP}', plain]}}}}}}
        run: echo "$NOTE"; exit 1
    """
    job_id = server.launch(file)
    array = server.until(job_id)["array"]
    quoted = MARKUP.replace(" ", "+")
    for path in (f"/jobs/?open={array}", f"/jobs/?user={quoted}", f"/jobs/{job_id}/rerun/", f"/jobs/{job_id}/"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    expect(page.get_by_role("region", name="Output")).to_have_text(MARKUP, use_inner_text=True)
    page.get_by_label("Search the whole log").fill("<img")
    page.keyboard.press("Enter")
    expect(page.locator(".matches")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width"), [("light", 1300), ("dark", 1300), ("light", 360)])
def test_every_page_fits_and_is_accessible(browse, server, scheme, width):
    long = "long" * 30
    running = server.launch(f"name: {long}\nresources: {{accelerators: L4}}\nrun: echo {long}; sleep 600")
    failed = server.until(server.launch("run: exit 1", num_jobs=2))
    worker = eventually(lambda: server.api("GET", "/pools/default")["workers"])[0]["name"]
    server.until(running, "RUNNING")
    page = browse(server, color_scheme=scheme, viewport={"width": width, "height": 800})
    page.expected_errors.append("404")
    jobs = ["/jobs/", f"/jobs/{running}/", f"/jobs/{failed['job_id']}/", f"/jobs/{failed['array']}/"]
    pools = ["/pools/", "/pools/default/", f"/pools/default/workers/{worker}/", "/pools/_apply/"]
    editors = ["/launch/?example=hello.yaml", *(f"/jobs/{failed['job_id']}/{form}/" for form in ("rerun", "retry"))]
    for path in ("/", *jobs, *editors, *pools, "/absent/"):
        page.goto(path)
        page.audit()
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    server.api("POST", "/jobs/cancel", {"job_ids": [running]})
