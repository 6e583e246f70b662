"""Use a report in Chromium. Each test also fails on any console error, and on any request but the page's own."""

import json
import math
import shutil
import statistics

import numpy as np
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


@pytest.fixture(scope="module")
def tab(browser):
    """All tests use one, since a new one takes longer to start and to compile Plotly than most of them run."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(60_000)
    page, errors, requests = context.new_page(), [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    context.on("request", lambda request: requests.append(request.url))
    yield page, errors, requests
    context.close()


@pytest.fixture
def open_page(tab):
    (page, errors, requests), opened = tab, []
    errors.clear()
    requests.clear()

    def open_at(path, width):
        page.set_viewport_size({"width": width, "height": 900})
        if page.url != path.as_uri():
            opened.append(path.as_uri())
            page.goto(path.as_uri())
        return page

    yield open_at
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == opened


@pytest.fixture
def visit(open_page, tmp_path):
    def open_report(folder):
        page = open_page(report(folder, tmp_path / "report.html"), 1200)
        page.wait_for_selector("#curves .js-line", state="attached")
        return page

    return open_report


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


def long_name(tag):
    return f"resnet50-imagenet-adamw-cosine-warmup-{tag}-mixup-cutmix-label-smoothing-bf16"


def score(seed, step):
    return step / 50 + seed**2 / 100


def trial(folder, lr, seed, steps=30, die=None, **options):
    with quiet_run(folder, {"lr": lr}, seed=seed, save_every=10, maximize="val/acc", **options) as run:
        run.track(weight=torch.zeros(1))
        for index in run.steps(steps):
            die_at(run, die)
            run.log({f"grad_norm/layer{layer}": 1.0 + layer for layer in range(36)})
            run.log(loss=100 * lr / (index + 1) + seed, score=score(seed, index + 1), elbo=-1.0 - index)
            if index in (4, 14):
                run.log({"val/acc": index / 20, "val/loss": 1 / index})


def diverge(folder):
    with quiet_run(folder, {"lr": 3}, save_every=1000, maximize="val/acc") as run:
        run.track(weight=torch.zeros(1))
        for index in run.steps(2000):
            if index == 1900:
                raise RuntimeError(f"cannot read {folder}/<b>shard</b>")
            run.log({f"grad_norm/layer{layer}": index / 7 for layer in range(10)}, kl=math.nan if index > 999 else 1)
            if accuracy := {500: 0.5, 1100: 0.9, 1800: 0.6}.get(index + 1):
                run.log({"val/acc": accuracy, **({"val/loss": 0.25} if index < 500 else {})})


def spike(folder):
    with quiet_run(folder, {"lr": 4}) as run:
        for index in run.steps(60):
            run.log(sample=sl.Text(str(index)))
    rows = ({"step": step, "spiky": 7.65 if step == 31_417 else 0.9 + step % 7 / 100} for step in range(61, 40_000))
    with (folder / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def make_study(root):
    """Eleven runs with long names. In their order, "again" is the first and "spike" the last."""

    def at(tag):
        return root / long_name(tag)

    for tag, seed, steps in [("again", 0, 30), ("s0", 0, 30), ("s1", 1, 30), ("s2", 2, 20)]:
        trial(at(tag), 0.1, seed, steps)
        sl.attach(at(tag), {"test/acc": 0.7 + seed / 10}, step=20)
    killed(trial, at("s3"), 0.1, 3, die=5)
    for seed in range(3):
        trial(at(f"fast{seed}"), 0.2, seed)
    trial(at("fork"), 0.2, 0, fork_from=(at("s0"), 20), allow_change=["lr"])
    with pytest.raises(RuntimeError):
        diverge(at("diverged"))
    spike(at("spike"))
    return root


class Study:
    """The page of `make_study`, which stays open from one test to the next."""

    def __init__(self, page):
        self.page = page

    def show(self, name, *tags, grouped=False, log=False, smoothing=0):
        """Set all controls in one go, and return the first chart's card. No tags means all runs."""
        controls = {"filter": name, "grouped": grouped, "log": log, "smoothing": smoothing}
        self.page.evaluate(
            """([controls, labels]) => {
              for (const [id, value] of Object.entries(controls)) {
                byId(id)[typeof value === "boolean" ? "checked" : "value"] = value;
              }
              for (const box of document.querySelectorAll("#runs td input")) {
                if (box.checked !== (!labels.length || labels.includes(box.ariaLabel))) box.click();
              }
              byId("reset").click();
              byId("filter").dispatchEvent(new Event("input"));
              byId("curves").scrollIntoView({ block: "center" });
            }""",
            [controls, [f"Show {long_name(tag)}" for tag in tags]],
        )
        self.settle()
        return self.page.locator("#curves > .card:visible").first

    def settle(self):
        until(self.page, "[...charts].every(([card, chart]) => card.hidden || !chart.stale)")

    def column(self, title):
        """By the runs' tags."""
        script = "table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))"
        head, *rows = self.page.locator("#runs").evaluate(script)
        return {row[1].strip("…"): row[head.index(title)] for row in rows}

    def point_at(self, card, x, y):
        """Move the mouse to a step and a value."""
        script = """(plot, [x, y]) => {
          const { xaxis, yaxis } = plot._fullLayout, box = plot.getBoundingClientRect();
          return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
        }"""
        for _ in range(20):  # A chart that is still being drawn misses the move.
            self.page.mouse.move(*card.locator(".plot").evaluate(script, [x, y]))
            self.page.wait_for_timeout(100)
            if card.locator(".hovertext").count():
                break


def drawn(card, kind):
    return card.locator(".plot").evaluate("(plot, kind) => plot.data.filter(trace => trace.meta === kind)", kind)


def range_of(card, axis):
    return card.locator(".plot").evaluate("(plot, axis) => plot.layout[axis].range", axis)


@pytest.fixture(scope="module")
def study_file(browser, tmp_path_factory):
    folder = make_study(tmp_path_factory.mktemp("study"))
    return report(folder, folder / "report.html")


@pytest.fixture
def study(open_page, study_file):
    return Study(open_page(study_file, 1280))


@pytest.fixture(params=[420, 1280])
def sized(open_page, study_file, request):
    return Study(open_page(study_file, request.param))


def test_a_failed_run_has_its_best_and_last_values_and_attached_ones_are_marked(sized):
    card = sized.show("test/acc", "s1")
    assert sized.column("best val/acc")["diverged"] == "0.9"
    assert sized.column("last val/loss")["diverged"] == "0.25"
    assert sized.column("test/acc (attached)")["s1"] == "0.8"
    expect(card.locator("h3")).to_have_text("test/acc (attached)")
    assert [(trace["x"], trace["y"]) for trace in drawn(card, "values")] == [([20], [pytest.approx(0.8)])]


def test_a_spike_keeps_its_tooltip_under_smoothing_and_smoothed_values_say_so(sized):
    card = sized.show("spiky", "spike", smoothing=60)
    expect(card).to_contain_text("Strong lines are smoothed")
    sized.point_at(card, 31_417, 7.65)
    expect(card.locator(".hovertext")).to_have_text("…spike…7.65 at step 31,417")
    card.locator(".plot").evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 1, pointNumber: 100}])")
    expect(card.locator(".hovertext")).to_contain_text("smoothed: 0.93 around step")


def test_long_names_show_the_part_that_differs_and_the_page_fits_its_window(sized):
    card = sized.show("score", "s1", "diverged")
    assert list(sized.column("run").values())[:3] == ["…again…", "…diverged…", "…fast0…"]
    sized.point_at(card, 10, score(1, 10))
    expect(card.locator(".hovertext")).to_contain_text("…s1…")
    assert sized.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert sized.page.locator("#time .stack").first.bounding_box()["width"] > 300


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["{0}-lr-1e-3-{0}", "{0}-lr-1e-4-{0}", "short"], ["…lr-1e-3…", "…lr-1e-4…", "short"]),
        (["{0}-a-{0}/x", "{0}-b-{0}/x", "{0}-b-{0}/y"], ["…a…x", "…b…x", "…b…y"]),
        (["{0}-a-b-{0}", "{0}-b-a-{0}", "{0}-a-b-{0}"], ["{0}-a-b-{0}", "{0}-b-a-{0}", "{0}-a-b-{0}"]),
    ],
)
def test_shortening_never_makes_different_names_alike(study, names, labels):
    names, labels = ([text.format("one-long-common-part") for text in texts] for texts in (names, labels))
    assert study.page.evaluate("names => shortened(names)", names) == labels


def test_runs_that_are_drawn_together_differ_in_colour_and_are_in_the_legend(sized):
    sized.show("no chart")
    styles = "nodes => nodes.map(node => getComputedStyle(node).backgroundColor)"
    assert len(set(sized.page.locator("#runs .swatch").evaluate_all(styles))) == 11
    card = sized.show("val/acc", "again", "s3", "spike")
    colors = sized.page.locator("#time .swatch").evaluate_all(styles)
    assert len(set(colors)) == 3
    expect(card.locator(".legend span")).to_have_text(["…again…", "…s3…"])
    keys = card.locator(".legend i").evaluate_all("nodes => nodes.map(node => node.style.borderTopColor)")
    assert keys == colors[:2]
    lines = card.locator(".plot").evaluate(
        """plot => plot.data.filter(trace => trace.meta === "values")
          .map(trace => Object.assign(new Option().style, { color: trace.line.color }).color)"""
    )
    assert lines == keys


def test_a_failed_run_shows_its_error_its_end_its_time_and_its_nans(sized):
    card = sized.show("kl", "diverged", "s3")
    failure = sized.page.locator("#failures li").first
    expect(failure).to_contain_text("…diverged… failed after step 1,900, at test_report_browser.py, line")
    expect(failure.locator("pre")).to_have_text("RuntimeError: cannot read …/<b>shard</b>")
    assert drawn(card, "ending")[0]["x"] == [1900]
    assert sized.column("time")["s3"].endswith(" s")  # It has no checkpoint to resume from.
    assert sized.page.locator("#time [title^='after the last checkpoint']").first.bounding_box()["width"] > 0
    expect(card).to_contain_text("✕ …diverged…: 900 NaN or infinite values from step 1,001 to 1,900")
    steps = drawn(card, "non-finite")[0]["x"]
    assert steps[0] == 1001
    assert min(np.diff(steps)) > 1900 / 20


def test_the_loss_and_the_evaluations_come_before_many_gradient_norms(sized):
    heads = sized.page.locator("#runs th").all_text_contents()
    assert [head for head in heads if head.startswith("last")] == [
        "last loss",
        "last val/loss",
        "last score",
        "last elbo",
    ]
    names = sized.page.locator("#curves h3 > :first-child").all_text_contents()
    assert len(names) > 40
    assert names[:4] == ["val/acc", "loss", "val/loss", "test/acc (attached)"]


def test_a_zoom_refits_all_charts_a_double_click_resets_all_and_the_best_mark_is_at_its_value(sized):
    first = sized.show("loss", "s0")
    second = sized.page.locator("#curves > .card:visible").nth(1)
    whole = [range_of(card, "yaxis") for card in (first, second)]
    assert [x for trace in drawn(first, "checkpoints") for x, symbol in stars(trace) if symbol == "star"] == [15]
    first.scroll_into_view_if_needed()
    sized.point_at(first, 8, 5)
    sized.page.mouse.down()
    sized.point_at(first, 12, 5)
    sized.page.mouse.up()
    until(sized.page, "zoomedSteps !== null")
    sized.settle()
    assert range_of(first, "yaxis") == pytest.approx([10 / 12, 10 / 8], abs=0.1)
    assert np.ptp(range_of(second, "yaxis")) < np.ptp(whole[1]) / 2
    second.locator(".plot").evaluate("plot => Plotly.relayout(plot, {'yaxis.range[0]': 7, 'yaxis.range[1]': 8})")
    sized.settle()
    assert range_of(second, "yaxis") == [7, 8]
    first.locator(".plot").dblclick()
    until(sized.page, "zoomedSteps === null")
    sized.settle()
    assert [range_of(card, "yaxis") for card in (first, second)] == whole


def stars(trace):
    return zip(trace["x"], trace["marker"]["symbol"], strict=True)


def test_what_is_left_out_or_blank_has_its_true_reason(sized):
    sized.show("sample", "spike")
    expect(sized.page.locator("#media h3")).to_have_text(
        "sample…spike… · 60 logged; a report takes at most 50, spread over the run"
    )
    sized.show("zzz", "spike")
    expect(sized.page.get_by_text("No curve has “zzz” in its name.")).to_be_visible()
    expect(sized.page.get_by_text("No media has “zzz” in its name.")).to_be_visible()
    card = sized.show("elbo", "s0", log=True)
    expect(card.get_by_text("No value is above 0, so the log scale shows nothing.")).to_be_visible()


def test_a_group_has_the_mean_and_the_band_of_its_finished_seeds_and_names_the_rest(study):
    card = study.show("score", grouped=True)
    legend = ["lr=0.1 (3 runs)", "lr=0.2 (3 runs)", "lr=0.2, forked at 20 (1 run)"]
    expect(card.locator(".legend span")).to_have_text(legend)
    expect(card).to_contain_text("The band is the mean ± one sample deviation.")
    expect(card).to_contain_text("lr=0.1: leaves out 10 steps that only some of its runs have")
    expect(study.page.locator("#groups")).to_contain_text("…again… (duplicate of …s0…), …s3… (stopped)")
    scores = [[score(seed, step) for seed in range(3)] for step in range(1, 21)]
    assert drawn(card, "values")[0]["y"] == pytest.approx([statistics.mean(x) for x in scores])
    upper, lower = ([statistics.mean(x) + sign * statistics.stdev(x) for x in scores] for sign in (1, -1))
    assert drawn(card, "band")[0]["y"][:-1] == pytest.approx(upper + lower[::-1])


def test_a_fork_is_drawn_from_its_parent_or_whole_without_it(study):
    card = study.show("score", "fork", "s0")
    assert [trace["x"][0] for trace in drawn(card, "values")] == [20, 1]
    assert [trace["x"] for trace in drawn(card, "forks")] == [[20]]
    assert study.column("from")["fork"] == "…s0… at 20"
    assert study.column("restarts")["fork"] == "0"
    assert [trace["x"][0] for trace in drawn(study.show("score", "fork"), "values")] == [1]


def test_the_theme_follows_the_system_and_can_be_switched(study):
    card = study.show("score", "s0")

    def is_dark():
        study.settle()
        body = study.page.evaluate("getComputedStyle(document.body).backgroundColor")
        paper = card.locator(".plot").evaluate("plot => plot.layout.paper_bgcolor")
        return int(body[4:].split(",")[0]) < 128, int(paper[1:3], 16) < 128

    assert is_dark() == (False, False)
    study.page.emulate_media(color_scheme="dark")
    until(study.page, "document.documentElement.dataset.theme === 'dark'")
    assert is_dark() == (True, True)
    study.page.get_by_label("Theme").select_option("light")
    assert is_dark() == (False, False)
    study.page.emulate_media(color_scheme="light")
