// Keep a card for each logged name: its chart, its legend, and what the chart leaves out. All share one zoom.
"use strict";

const charts = new Map();
let zoomedSteps = null, pendingFrame = 0;

// A run may log thousands of names, so a chart is drawn only once it is near the screen.
const nearScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) charts.get(target).near = isIntersecting;
  drawStale();
}, { rootMargin: "800px" });

function buildCharts() {
  for (const name of data.names) {
    const part = (tag, className) => element(tag, { className, hidden: className === "empty" });
    const chart = {
      plot: part("div", "plot"), empty: part("p", "empty"), legend: part("div", "legend"),
      notes: part("ul", "remarks quiet"), remark: quiet(""),
    };
    const heading = element("h3", {}, element("span", {}, name), chart.remark);
    const area = element("div", { className: "area" }, chart.plot, chart.empty);
    const card = element("div", { className: "card" }, heading, area, chart.legend, chart.notes);
    charts.set(card, { ...chart, name, values: null, near: false, stale: true, listening: false });
    byId("curves").append(card);
    nearScreen.observe(card);
  }
}

function showCharts() {
  const shown = drawn();
  for (const [card, { name }] of charts) card.hidden = !wanted(name) || !shown.some((one) => one.curves.has(name));
  const none = [...charts.keys()].every((card) => card.hidden);
  const reason = data.names.length ? whyNothing(data.names, "curve") : "No numbers have been logged.";
  say(byId("no-curves"), none ? reason : "");
  redrawCharts();
}

function whyNothing(names, noun) {
  if (!drawn().length) return "Nothing is ticked in the table.";
  if (!shownRuns().length) return "None of the ticked groups has a finished run.";
  const filter = byId("filter").value;
  if (!names.some(wanted)) return `No ${noun} has “${filter}” in its name.`;
  return `The ticked runs have no ${noun}${filter && ` with “${filter}” in its name`}.`;
}

function drawStale() {
  const view = { steps: zoomedSteps, smoothing: byId("smoothing").value / 100 };
  for (const id of ["log", "restarts", "checkpoints"]) view[id] = byId(id).checked;
  for (const [card, chart] of charts) {
    if (!chart.near || !chart.stale || card.hidden) continue;
    chart.stale = false;
    drawCard(chart, { ...view, values: chart.values });
    if (chart.listening) continue;
    chart.plot.on("plotly_relayout", (change) => followZoom(chart, change));
    chart.plot.on("plotly_doubleclick", resetZoom);
    chart.listening = true;
  }
}

function drawCard({ name, plot, remark, empty, legend, notes }, view) {
  const having = drawn().filter((series) => series.curves.has(name));
  const curves = having.map((series) => series.curves.get(name));
  const { kinds, hasValues } = drawCurves(plot, name, having, view);
  remark.textContent = curves.some((curve) => curve.mean) ? "thinned, with its extremes kept" : "";
  say(empty, hasValues ? "" : whyBlank(curves, view));
  legend.replaceChildren(...having.map((series, index) => legendEntry(series, curves[index])));
  const remarks = [
    kinds.has("smoothed") && "Strong lines are smoothed; faint ones are raw.",
    kinds.has("band") && "The band is the mean ± one sample deviation.",
    ...having.flatMap((series, index) => remarksOn(series, curves[index], view)),
    [kinds.has("forks") && "◆ branches off its parent", kinds.has("ending") && "■ ended unfinished"]
      .filter(Boolean).join(" · "),
  ];
  notes.replaceChildren(...remarks.filter(Boolean).map((text) => element("li", {}, text)));
}

function legendEntry(series, curve) {
  const style = `border-top: 3px ${{ dash: "dashed", dot: "dotted" }[series.dash] ?? "solid"} ${series.color}`;
  const all = series.members?.length, count = curve.runs ?? 1;
  const basis = !all ? "" : count < all ? ` (${count} of ${all} runs)` : ` (${counted(count, "run")})`;
  return element("span", { title: series.name }, element("i", { style }), series.label + basis);
}

function remarksOn(series, curve, view) {
  const { broken, partial, span } = curve, remarks = [];
  if (broken) {
    const where = `${broken.count > 1 ? `from step ${whole(broken.first)} to` : "at step"} ${whole(broken.last)}`;
    remarks.push(`✕ ${series.label}: ${counted(broken.count, "NaN or infinite value")} ${where}`);
  }
  if (span?.length > 1) remarks.push(`${series.label}: the mean of values from steps ${whole(span[0])} to ${whole(span.at(-1))}`);
  if (partial) remarks.push(`${series.label}: leaves out ${counted(partial, "step")} that only some of its runs have`);
  if (view.log && pointsOf(curve).y.some((value) => value <= 0)) {
    remarks.push(`${series.label}: the log scale leaves out its values of 0 and below`);
  }
  return remarks;
}

function whyBlank(curves, view) {
  const some = (test) => curves.some((curve) => pointsOf(curve).y.some(test));
  if (!some(() => true)) return "The runs have no step in common, so there is no mean.";
  if (!some(Number.isFinite)) return "Every value is NaN or infinite.";
  if (view.log && !some((value) => value > 0 && value < Infinity)) {
    return "No value is above 0, so the log scale shows nothing.";
  }
  return "There is no value to draw at these steps.";
}

// The values are fitted to the steps in view, except on a chart where a box or its axis was dragged.
function followZoom(chart, change) {
  const range = (axis) => [0, 1].some((end) => `${axis}.range[${end}]` in change) && chart.plot.layout[axis].range;
  const steps = range("xaxis"), values = range("yaxis");
  if (!steps && !values) return;
  if (steps) {
    zoomedSteps = [...steps];
    refitValues();
  }
  if (values && !(steps && chart.plot.layout.dragmode === "pan")) chart.values = [...values];
  redrawCharts();
}

function refitValues() {
  for (const chart of charts.values()) chart.values = null;
  redrawCharts();
}

function resetZoom() {
  zoomedSteps = null;
  refitValues();
}

function redrawCharts() {
  for (const chart of charts.values()) chart.stale = true;
  cancelAnimationFrame(pendingFrame);
  pendingFrame = requestAnimationFrame(drawStale);
}
