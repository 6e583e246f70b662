"""Use a report in Chromium. Each test also fails on any console error, and on any request but the page's own."""

import json
import math
import shutil

import pytest
import torch
from support.runs import die_at, killed, quiet_run

import steadyloop as sl
from steadyloop.analysis.report import report

pytest.importorskip("plotly")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
MARKUP = '</script><b id="injected">$data &amp; %{x}</b><!--'
PLOT = "document.querySelector('#curves .plot')"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=path, args=FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser, tmp_path):
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    context.set_default_timeout(60_000)
    page, errors, requests = context.new_page(), [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    context.on("request", lambda request: requests.append(request.url))

    def open_report(folder):
        page.goto(report(folder, tmp_path / "report.html").as_uri())
        page.wait_for_selector("#curves .js-line", state="attached")
        return page

    yield open_report
    context.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


def zigzag(folder, scale, die=None):
    with quiet_run(folder, {"scale": scale}, save_every=50) as run:
        run.track(weight=torch.zeros(1))
        for index in run.steps(200):
            die_at(run, die)
            run.log(loss=scale * (1 + 2 * (index % 2)), other=math.nan if index == 9 else index)
            if index % 100 == 0:
                run.log(sample=sl.Image(torch.rand(8, 8 + index)), spread=sl.Histogram([1, 2, 2], bins=2))


def until(page, condition):
    """Playwright's own polling evaluates text within the page, which the page's policy forbids."""
    for _ in range(600):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    raise AssertionError(condition)


def traces(page, kind, axis):
    return page.evaluate(f"{PLOT}.data.filter(trace => trace.meta === '{kind}').map(trace => trace.{axis})")


def test_curves_are_drawn_and_every_control_works(tmp_path, visit):
    killed(zigzag, tmp_path / "runs/a", 10, die=120)
    zigzag(tmp_path / "runs/a", 10)
    zigzag(tmp_path / "runs/b", 9)
    page = visit(tmp_path / "runs")
    plot = page.locator("#curves .plot").first
    assert traces(page, "values", "y") == [[10, 30] * 100, [9, 27] * 100]
    widths = sorted(line.bounding_box()["width"] for line in plot.locator(".js-line").all())
    assert len(widths) == 3
    assert widths[0] < 10 < 300 < widths[1]  # a restart's upright line, and two curves
    assert traces(page, "restarts", "x") == [[100]]
    assert traces(page, "checkpoints", "x") == [[150, 200]] * 2
    assert page.evaluate("document.querySelectorAll('#curves .plot')[1].data[1].x") == [10]  # the NaN

    page.get_by_label("Smoothing").fill("100")
    until(page, f"{PLOT}.data.some(trace => trace.meta === 'smoothed')")
    assert traces(page, "smoothed", "y")[0][10:] == pytest.approx([20] * 190, abs=1)
    page.get_by_label("Log scale").check()
    until(page, f"{PLOT}.layout.yaxis.type === 'log' && {PLOT}.layout.yaxis.range[1] < 2")
    page.locator("#restarts").uncheck()
    page.locator("#checkpoints").uncheck()
    until(page, f"{PLOT}.data.every(trace => !trace.yaxis)")

    box = plot.bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    ranges = "[...document.querySelectorAll('#curves .plot')].map(plot => plot.layout.xaxis.range)"
    until(page, f"{ranges}.every(([low, high]) => low > 50 && high < 150)")
    page.get_by_text("Reset zoom").click()
    until(page, f"{ranges}.every(([low, high]) => low <= 1 && high >= 200)")

    names = page.locator("#runs td:nth-child(2)")
    for order in (["b", "a"], ["a", "b"]):  # As text, 10 would come before 9.
        page.get_by_role("button", name="scale").click()
        expect(names).to_have_text(order)
    assert page.locator("#time [title^='lost to restarts']").first.bounding_box()["width"] > 0

    page.get_by_label("Show b").uncheck()
    until(page, f"{PLOT}.data.filter(trace => trace.meta === 'values').length === 1")
    until(page, "document.querySelector('#media img').naturalWidth === 108")
    page.get_by_label("Step of sample").first.fill("0")
    until(page, "document.querySelector('#media img').naturalWidth === 8")
    expect(page.locator("#media .card:visible .bars .point")).to_have_count(2)
    page.get_by_label("Filter names").fill("oth")
    expect(page.locator("h3:visible")).to_have_text(["other"])


def test_a_thinned_curve_shows_its_spikes_and_smooths_to_its_true_mean(tmp_path, visit):
    with quiet_run(tmp_path / "run"):
        pass
    rows = (json.dumps({"step": step, "loss": 100 * (step % 10 == 0)}) for step in range(1, 50_001))
    (tmp_path / "run/metrics.jsonl").write_text("\n".join(rows) + "\n")
    page = visit(tmp_path / "run")
    (values,) = traces(page, "values", "y")
    assert len(values) < 11_000
    assert values.count(100) == 5000
    page.get_by_label("Smoothing").fill("50")
    until(page, f"{PLOT}.data.some(trace => trace.meta === 'smoothed')")
    assert traces(page, "smoothed", "y")[0] == pytest.approx([10] * 5000)


def test_markup_in_names_settings_and_media_stays_text(tmp_path, visit):
    name = "<b>a&amp;%{x}"
    with quiet_run(tmp_path / name, {MARKUP: MARKUP, "escape": "\x1b[31m"}) as run:
        for _ in run.steps(3):
            run.log({MARKUP: 1, "__proto__": 2, "text": sl.Text(MARKUP), "image": sl.Image(torch.eye(2), MARKUP)})
    page = visit(tmp_path / name)
    expect(page.locator("h1")).to_have_text(name)
    expect(page.locator("#curves h3")).to_have_text([MARKUP, "__proto__"])
    expect(page.locator("#shared td")).to_have_text([MARKUP, r"\x1b[31m", "0"])
    expect(page.locator("#media pre")).to_have_text(MARKUP)
    expect(page.get_by_text(f"step 3 · {MARKUP}")).to_have_count(1)
    page.evaluate(f"Plotly.Fx.hover({PLOT}, [{{curveNumber: 0, pointNumber: 1}}])")
    expect(page.locator(".hovertext")).to_have_text(f"{name}1 at step 2")
    assert page.locator("#injected, b").count() == 0
