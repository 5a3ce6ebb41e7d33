"""The pages of a job and of a worker show an output that could not be saved, and can give it up."""

import pytest
from playwright.sync_api import expect

from tests.support.harness import Deployment, eventually

pytestmark = pytest.mark.slow


def test_an_unsaved_output_is_shown_and_can_be_discarded(browse):
    with Deployment(MAX_OUTPUT_GIB=0.001) as deployment:
        deployment.apart().agent("worker")
        job_id = deployment.launch("run: head -c 3000000 /dev/urandom > $SKYWEB_OUTPUT/model")
        (output,) = deployment.until(job_id, "FAILED")["unsaved"]
        page = browse(deployment)
        for path in (f"/jobs/{job_id}/", "/pools/default/workers/worker/"):
            page.goto(path)
            expect(page.locator("#unsaved")).to_contain_text(output["path"])
            page.audit()
        page.click("#discard")
        expect(page.locator("#question")).to_contain_text("unsaved output")
        page.click("#confirm")
        eventually(lambda: not deployment.worker("worker"))
        page.goto(f"/jobs/{job_id}/")
        expect(page.locator("#reason")).to_contain_text("was discarded")
        page.goto("about:blank")
