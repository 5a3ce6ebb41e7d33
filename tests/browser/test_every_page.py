"""Every page that links lead to passes axe-core, fits a phone, and can be worked by keyboard."""

from urllib.parse import urlsplit

import pytest

from tests.support.pages import crawl

# The controls that are shown, but that the Tab key skips, and the pointer's targets that are not controls.
NOT_BY_KEYBOARD = """() => {
    const controls = "a[href], button, input, select, textarea, summary";
    const isOffered = (one) => one.tabIndex < 0 ? false : one.matches(controls);
    return [...document.querySelectorAll("body *")]
        .filter((one) => one.checkVisibility() && !one.closest("[aria-hidden=true], label, .terminal, #changelist"))
        .filter((one) => one.matches(controls) || getComputedStyle(one).cursor === "pointer")
        .filter((one) => !isOffered(one.closest(controls) ?? one))
        .map((one) => one.outerHTML.slice(0, 100));
}"""
TOO_WIDE = "() => document.documentElement.scrollWidth - innerWidth"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_page_fits_a_phone_and_works_by_keyboard(browse, server):
    server.until(server.launch("run: echo a > $SKYWEB_OUTPUT/a; false"), "FAILED")
    server.api("POST", "/schedules", {"yaml": "name: yearly\nrun: 'true'", "cron": "0 0 29 2 *"})
    page, faults, admin_pages = browse(server, viewport={"width": 360, "height": 740}), [], set()

    page.expected_errors.append("Applying inline style")  # axe-core does so itself, to read the admin's `@import`.

    def visit(url):
        # The admin's pages of single records differ only in their rows, so one of each kind is enough.
        if (kind := url.split("/")[-2]) in ("change", "history"):
            if kind in admin_pages:
                return page.request.get(url, ignore_https_errors=True).text()
            admin_pages.add(kind)
        page.emulate_media(color_scheme="dark")  # The other tests audit in light, at a desktop's width.
        page.goto(url)
        try:
            page.audit()
        except AssertionError as error:
            faults.append(str(error).splitlines()[0])
        faults.extend(f"{url}: {one}" for one in page.evaluate(NOT_BY_KEYBOARD))
        faults.extend(f"{url} is {pixels} px too wide" for pixels in [page.evaluate(TOO_WIDE)] if pixels > 0)
        return page.content()

    crawl(visit, prefix=urlsplit(server.public_url).path)
    assert not faults, "\n".join(faults)
    assert admin_pages == {"change", "history"}
