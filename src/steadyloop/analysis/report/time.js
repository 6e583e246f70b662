// Draw where each run's time went.
"use strict";

const ACTIVITIES = [
  ["compute", "compute", "#56657c"],
  ["data", "waiting for data", "#b7791f"],
  ["evaluation", "evaluation", "#0f8b8d"],
  ["saving", "saving", "#8b6fd6"],
  ["lost", "lost to restarts", "#d64550"],
  ["untimed", "after the last checkpoint", "repeating-linear-gradient(135deg, #6f7b8c 0 3px, #8b95a3 3px 6px)"],
];

function drawTime() {
  const sum = (run) => ACTIVITIES.reduce((total, [key]) => total + (run.seconds?.[key] ?? 0), 0);
  const longest = Math.max(...shownRuns().map(sum));
  const rows = shownRuns().flatMap((run) => {
    const name = element("span", { title: run.name }, swatch(run.color), run.label), total = sum(run);
    if (!total) return [name, element("div", { className: "quiet" }, "No time was recorded."), quiet("")];
    const parts = ACTIVITIES.map(([key, label, color]) => {
      const seconds = run.seconds[key], share = `${Math.round((100 * seconds) / total)}%`;
      const style = `width: ${(100 * seconds) / longest}%; background: ${color}`;
      return element("span", { style, title: `${label}: ${duration(seconds)}, ${share}` }, element("span", {}, share));
    });
    return [name, element("div", { className: "stack" }, ...parts), quiet(duration(total))];
  });
  byId("time").replaceChildren(...(rows.length ? rows : [element("p", { className: "empty" }, whyNothing([], ""))]));
}
