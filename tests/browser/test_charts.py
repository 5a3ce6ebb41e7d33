"""The charts on the job and usage pages."""

import math
import time

import pytest
from playwright.sync_api import expect

from jobs.monitoring import samples
from tests.support.harness import eventually

PIXELS = "(canvas) => canvas.toDataURL()"


def add_samples(log_file, *times_and_cpus):
    with log_file.with_suffix(samples.SUFFIX).open("ab") as file:
        file.writelines(samples.RECORD.pack(at, cpus, 2, math.nan, math.nan) for at, cpus in times_and_cpus)


def hover_at_right_edge(chart):
    area = chart.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] - 2, "y": 10})
    return chart.locator(".chart-tooltip")


@pytest.mark.slow
def test_a_jobs_charts_follow_refreshes_themes_and_resizes(page, server):
    job = server.launch("run: echo charted; sleep 600")
    logs = server.home / "logs"
    log_file = eventually(lambda: next((one for one in logs.rglob("*.log") if b"charted" in one.read_bytes()), None))
    page.goto(f"/jobs/{job}/")
    later = time.time() + 1000  # After any real sample, so that the test's own is the latest.
    add_samples(log_file, (later, 0.25), (later + 500, 0.5))
    page.refresh()
    chart = page.get_by_role("img", name="CPU over time")
    tooltip = hover_at_right_edge(chart)
    expect(tooltip).to_contain_text("0.5 cores")

    canvas = chart.locator("canvas").element_handle()
    add_samples(log_file, (later + 1000, 0.75))
    page.refresh()
    expect(tooltip).to_contain_text("0.75 cores")
    assert canvas.evaluate("(canvas) => canvas.isConnected")
    expect(page.locator("canvas")).to_have_count(2)

    light = canvas.evaluate(PIXELS)
    page.emulate_media(color_scheme="dark")
    eventually(lambda: canvas.evaluate(PIXELS) != light)
    page.set_viewport_size({"width": 360, "height": 700})
    eventually(lambda: canvas.bounding_box()["width"] < 360)

    # uPlot's destroy() removes its markup, along with its listeners on the window.
    assert chart.evaluate("(chart) => (chart.remove(), chart.querySelector('canvas'))") is None
    server.api("POST", "/jobs/cancel", {"job_ids": [job]})


@pytest.mark.slow
def test_the_usage_chart_shows_values_on_hover_and_only_charts_load_the_library(page, server):
    server.until(server.launch("run: 'true'"))
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto("/usage/?user=nobody")
    assert not any("uplot" in url or "charts.js" in url for url in requested)
    page.goto("/usage/")
    expect(hover_at_right_edge(page.get_by_role("img", name="CPU-hours by day"))).to_contain_text(", of which")
