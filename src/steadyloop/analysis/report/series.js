// The runs and the groups of runs: which of them are drawn, and in which colour.
"use strict";

const COLORS = {
  light: ["#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#7c3aed", "#65a30d", "#57534e"],
  dark: ["#60a5fa", "#fb923c", "#34d399", "#e879f9", "#facc15", "#22d3ee", "#f87171", "#a78bfa", "#a3e635", "#d6d3d1"],
};
const DASHES = ["solid", "dash", "dot"];
const AT_FIRST = COLORS.light.length;

const data = JSON.parse(byId("data").textContent);
const labels = shortened(data.runs.map((run) => run.name));
const runs = data.runs.map((run, index) => ({
  ...run, label: labels[index], curves: new Map(run.curves), shown: index < AT_FIRST,
}));
for (const run of runs) {
  run.ancestors = run.ancestors.map(({ run, step }) => ({ run: runs[run], step }));
  run.origin = run.parent === null ? null : `${labels[run.parent]} at ${whole(run.ancestors[0].step)}`;
}

const settingLabels = data.groups[0]?.settings.map((_, at) => shortened(data.groups.map((x) => x.settings[at][1])));
const groups = data.groups.map((group, index) => {
  const members = group.members.map((place) => runs[place]);
  const words = (value) => [
    ...group.settings.map(([key], at) => `${key}=${value(at) ?? "–"}`),
    ...group.forked_at.map((step) => `forked at ${whole(step)}`),
    ...group.changes.map(([step, text]) => `${text} at step ${whole(step)}`),
  ].join(", ") || "all runs";
  return {
    name: words((at) => group.settings[at][1]),
    label: words((at) => settingLabels[at][index]),
    members,
    leftOut: group.left_out.map(([place, reason]) => ({
      run: runs[place], reason: typeof reason === "number" ? `duplicate of ${runs[reason].label}` : reason,
    })),
    curves: members.length === 1 ? members[0].curves : new Map(group.curves),
    shown: index < AT_FIRST,
    ancestors: [], restarts: [], checkpoints: [],
    forks: group.forked_at.map((step) => ({ step, text: `forked at step ${whole(step)}` })),
  };
});
// Forks of different parents can have the same settings.
for (const group of groups.filter((one) => groups.some((other) => other !== one && other.label === one.label))) {
  group.label += ` (${(group.members[0] ?? group.leftOut[0].run).label})`;
}

const theme = () => document.documentElement.dataset.theme;
const isGrouped = () => byId("grouped").checked;
const drawn = () => (isGrouped() ? groups : runs).filter((series) => series.shown);
const shownRuns = () => (isGrouped() ? drawn().flatMap((group) => group.members) : drawn());
const wanted = (name) => name.toLowerCase().includes(byId("filter").value.toLowerCase());

// Each takes the first colour that no other has, and keeps it for as long as it is drawn.
function assignColors() {
  const all = isGrouped() ? groups : runs;
  for (const series of all) if (!series.shown) series.slot = undefined;
  const taken = new Set(all.map((series) => series.slot));
  let free = 0;
  for (const series of [...runs, ...groups]) series.color = null;
  for (const series of drawn()) {
    while (taken.has(free)) free++;
    const slot = (series.slot ??= free++);
    const lightness = (theme() === "dark" ? 58 : 32) + 6 * (slot % 4);
    series.color = COLORS[theme()][slot] ?? `hsl(${((slot * 137.508) % 360).toFixed(1)}, 65%, ${lightness}%)`;
    series.dash = DASHES[Math.floor(slot / AT_FIRST) % DASHES.length];
    for (const run of series.members ?? []) run.color = series.color;
  }
}

function swatch(color) {
  return element("span", { className: "swatch", style: color ? `background: ${color}; border: 0` : "" });
}
