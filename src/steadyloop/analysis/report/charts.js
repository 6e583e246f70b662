// Draw curves and histograms with Plotly.
"use strict";

const PLOT_OPTIONS = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: false,
  modeBarButtons: [["zoom2d", "pan2d", "toImage"]],
};

const MARKS_ACROSS = 10; // at most this many ✕ of one curve, so that they never run together into a line

// Plotly reads tags and entities in every label.
const literal = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
// A tooltip does not wrap by itself, and is cut off at the chart's edge.
const LINE = new RegExp(`.{1,${LONG}}$|.{${LONG / 2},${LONG}}[-_/ ]|.{1,${LONG}}`, "gu");
const wrapped = (text) => (text.match(LINE) ?? []).map(literal).join("<br>");

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return Array.from(new Float64Array(bytes.buffer));
}

function pointsOf(curve) {
  if (!curve.points) {
    const x = unpack(curve.x), y = unpack(curve.y), deviation = curve.deviation && unpack(curve.deviation);
    const finite = (_, index) => Number.isFinite(y[index]);
    const [middle, mean, weight] = curve.mean
      ? [curve.middle, curve.mean, curve.weight].map(unpack)
      : [x.filter(finite), y.filter(finite), y.filter(finite).fill(1)];
    curve.points = { x, y, deviation, middle, mean, weight, broken: x.filter((_, index) => !finite(_, index)) };
  }
  return curve.points;
}

// A centred mean, which does not lag. The window narrows at the start, where curves are steep. It is summed anew
// for each point, since a running sum would never recover from one huge value.
function smoothed({ middle, mean, weight }, reach) {
  const y = mean.map((_, index) => {
    const side = Math.min(reach, index);
    let total = 0, count = 0;
    for (let other = Math.max(0, index - side); other <= Math.min(mean.length - 1, index + side); other++) {
      total += mean[other] * weight[other];
      count += weight[other];
    }
    return total / count;
  });
  return { x: middle, y };
}

// The step up to which a drawn ancestor already shows this run's curve.
function inheritedUntil(series, name) {
  if (data.attached.includes(name)) return -1;
  return series.ancestors.find(({ run }) => run.shown && run.curves.has(name))?.step ?? -1;
}

// A fork's line begins at the last point that it shares. What the scale cannot show becomes a gap.
function visiblePart({ x, y, deviation }, from, log) {
  const first = Math.max(0, x.findLastIndex((step) => step <= from));
  const shown = y.slice(first).map((value) => (Number.isFinite(value) && (!log || value > 0) ? value : null));
  return { x: x.slice(first), y: shown, ...(deviation && { customdata: deviation.slice(first) }) };
}

// A smoothed line must not bridge a stretch that has no finite value.
function withGaps({ x, y }, broken) {
  const line = { x: [], y: [] }, wide = (x.at(-1) - x[0]) / 50;
  x.forEach((step, index) => {
    const gap = step - x[index - 1] > wide ? broken.find((at) => at > x[index - 1] && at < step) : undefined;
    line.x.push(...(gap === undefined ? [step] : [gap, step]));
    line.y.push(...(gap === undefined ? [y[index]] : [NaN, y[index]]));
  });
  return line;
}

function curveTraces(series, curve, from, view) {
  const points = pointsOf(curve), part = visiblePart(points, from, view.log);
  const reach = Math.round(0.05 * view.smoothing ** 2 * points.mean.length);
  const tooltip = (text) => `${wrapped(series.label)}<br>${text}<extra></extra>`;
  const line = { type: "scatter", mode: "lines", line: { color: series.color, width: 1.6, dash: series.dash } };
  const spread = curve.deviation ? ` ± %{customdata:.3~g}` : "";
  const basis = curve.deviation ? `<br>mean ± deviation of ${curve.runs} runs` : "";
  const raw = { ...line, ...part, meta: "values" };
  raw.hovertemplate = tooltip(`%{y:.6~g}${spread} at step %{x:,.0f}${basis}`);
  // A point between two gaps has no line to show it.
  const alone = part.y.map((y, index) => y !== null && (part.y[index - 1] ?? part.y[index + 1] ?? null) === null);
  if (curve.count < 20 || alone.includes(true)) {
    const size = curve.count < 20 ? 6 : alone.map((is) => 4 * is);
    Object.assign(raw, { mode: "lines+markers", marker: { size, opacity: 1, line: { width: 0 } } });
  }
  if (!view.smoothing || !(reach || curve.mean)) return [raw];
  const smooth = visiblePart(withGaps(smoothed(points, reach), points.broken), from, view.log);
  const hovertemplate = tooltip("smoothed: %{y:.4~g} around step %{x:,.0f}");
  return [{ ...raw, opacity: 0.3 }, { ...line, ...smooth, meta: "smoothed", hovertemplate }];
}

// An outline for each unbroken stretch of the mean. On the log scale, a lower edge of 0 or less runs off the chart.
function bandTrace(series, { x, y, customdata: deviation }, log) {
  const band = { x: [], y: [] };
  let stretch = [];
  for (let index = 0; index <= x.length; index++) {
    if (index < x.length && y[index] !== null && Number.isFinite(deviation[index])) {
      stretch.push(index);
    } else if (stretch.length) {
      const back = [...stretch].reverse(), lower = (at) => y[at] - deviation[at];
      band.x.push(...[...stretch, ...back].map((at) => x[at]), null);
      band.y.push(...stretch.map((at) => y[at] + deviation[at]), ...back.map(lower), null);
      stretch = [];
    }
  }
  return {
    type: "scatter", mode: "lines", meta: "band", fill: "toself", hoverinfo: "skip", opacity: 0.2,
    fillcolor: series.color, line: { color: series.color, width: x.length === 1 ? 8 : 0, simplify: false },
    x: band.x, y: band.y.map((value) => (log && value !== null && value <= 0 ? Number.MIN_VALUE : value)),
  };
}

// Marks lie on an axis of their own, so that they keep their height under any zoom or scale.
function markTrace(series, meta, marks, height, symbol) {
  return {
    type: "scatter", mode: "markers", meta, yaxis: "y2", cliponaxis: false,
    x: marks.map((mark) => mark.step),
    y: marks.map(() => height),
    text: marks.map((mark) => `${wrapped(series.label)}<br>${wrapped(mark.text)}`),
    marker: { color: series.color, size: 8, symbol: marks.map((mark) => (mark.best ? "star" : symbol)) },
    hovertemplate: "%{text}<extra></extra>",
  };
}

function uprights(series, marks) {
  return {
    type: "scatter", mode: "lines", yaxis: "y2", hoverinfo: "skip",
    x: marks.flatMap((mark) => [mark.step, mark.step, null]),
    y: marks.flatMap(() => [0, 1, null]),
    line: { color: series.color, width: 1, dash: "dot" },
  };
}

function brokenMarks(steps, [low, high]) {
  const marks = [];
  for (const step of steps.filter((step) => step >= low && step <= high)) {
    const last = marks.at(-1);
    if (last && step - last.step < (high - low) / MARKS_ACROSS) last.text = `${last.first}, and at later ones`;
    else marks.push({ step, first: `NaN or infinite at step ${whole(step)}` });
  }
  return marks.map((mark) => ({ text: mark.first, ...mark }));
}

function markTraces(series, curve, from, span, view) {
  const own = (marks) => marks.filter((mark) => mark.step > from || mark.best);
  const placed = (marks) => own(marks).map((mark) => ({ ...mark, text: `${mark.text} at step ${whole(mark.step)}` }));
  const restarts = view.restarts ? placed(series.restarts) : [];
  const forks = series.forks.filter((mark) => mark.step >= from);
  const end = series.ending ? [{ ...series.ending, text: endingText(series.ending) }] : [];
  const broken = brokenMarks(pointsOf(curve).broken.filter((step) => step > from), span);
  return [
    markTrace(series, "non-finite", broken, 0.95, "x"),
    uprights(series, [...restarts, ...forks]),
    markTrace(series, "restarts", restarts, 1, "triangle-down"),
    markTrace(series, "forks", forks, 1, "diamond"),
    markTrace(series, "ending", end, 1, "square"),
    markTrace(series, "checkpoints", view.checkpoints ? placed(series.checkpoints) : [], 0, "triangle-up"),
  ];
}

const endingText = ({ text, step }) => `${text} after step ${whole(step)}`;

// The range of the values between two steps, where lines cross those too, with room for the marks. Null if none.
function fitted(traces, [low, high], log) {
  let least = Infinity, most = -Infinity;
  const take = (value) => ([least, most] = [Math.min(least, value), Math.max(most, value)]);
  for (const { x, y } of traces) {
    const at = y.map((value) => (value === null || !log ? value : value > Number.MIN_VALUE ? Math.log10(value) : null));
    at.forEach((value, index) => {
      if (value === null) return;
      if (x[index] >= low && x[index] <= high) take(value);
      const step = x[index - 1], before = at[index - 1] ?? null;
      for (const edge of before === null ? [] : [low, high]) {
        const share = (edge - step) / (x[index] - step);
        if (share > 0 && share < 1) take(before + share * (value - before));
      }
    });
  }
  if (least > most) return null;
  const room = most - least || Math.abs(most) || 1;
  return [least - 0.08 * room, most + 0.14 * room];
}

function baseLayout() {
  const style = getComputedStyle(document.documentElement), color = (name) => style.getPropertyValue(name).trim();
  const axis = {
    gridcolor: color("--rule"), zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 5,
  };
  return {
    margin: { l: 40, r: 8, t: 10, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11, color: color("--quiet") },
    paper_bgcolor: color("--card"),
    plot_bgcolor: color("--card"),
    showlegend: false,
    xaxis: { ...axis, type: "linear", exponentformat: "SI" },
    yaxis: axis,
  };
}

// Returns the kinds of trace that were drawn, and whether any value is in view.
function drawCurves(plot, name, having, view) {
  const parts = having.map((one) => ({ series: one, curve: one.curves.get(name), from: inheritedUntil(one, name) }));
  const ends = parts.flatMap(({ series, curve }) => {
    const { x } = pointsOf(curve), marks = [...series.checkpoints, ...(series.ending ? [series.ending] : [])];
    return [...x.slice(0, 1), ...x.slice(-1), ...marks.map((mark) => mark.step)];
  });
  const extent = [ends.reduce((a, b) => Math.min(a, b), Infinity), ends.reduce((a, b) => Math.max(a, b), -Infinity)];
  const span = view.steps ?? extent, bands = [];
  const traces = parts.flatMap(({ series, curve, from }) => {
    const own = curveTraces(series, curve, from, view);
    if (curve.deviation) bands.push(bandTrace(series, own[0], view.log));
    return [...own, ...markTraces(series, curve, from, span, view)];
  });
  const shown = [...bands, ...traces].filter((trace) => trace.x.length);
  // On the log scale a band's lower edge can dive by decades, which would flatten the lines.
  const lines = traces.filter((trace) => !trace.yaxis), floor = view.log ? fitted(lines, span, true)?.[0] - 1 : NaN;
  const range = fitted([...bands, ...lines], span, view.log);
  if (range?.[0] < floor) range[0] = floor;
  const layout = { ...baseLayout(), dragmode: plot.layout?.dragmode };
  Object.assign(layout.xaxis, view.steps ? { range: [...view.steps] } : { autorange: true });
  Object.assign(layout.yaxis, { type: view.log ? "log" : "linear", minorloglabels: "complete" });
  Object.assign(layout.yaxis, { range: [...(view.values ?? range ?? [0, 1])], visible: Boolean(range) });
  layout.yaxis2 = { overlaying: "y", range: [0, 1], fixedrange: true, visible: false };
  Plotly.react(plot, shown, layout, PLOT_OPTIONS);
  return { kinds: new Set(shown.map((trace) => trace.meta)), hasValues: Boolean(range) };
}

function drawHistogram(plot, { edges, counts }, color) {
  const x = counts.map((_, index) => (edges[index] + edges[index + 1]) / 2);
  const bars = { type: "bar", x, y: counts, marker: { color } };
  return Plotly.react(plot, [bars], { ...baseLayout(), bargap: 0 }, PLOT_OPTIONS);
}
