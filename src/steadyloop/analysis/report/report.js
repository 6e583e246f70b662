// Build the header, and tie the controls to the parts of the page.
"use strict";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function buildHeader() {
  document.title = `${data.title} · steadyloop`;
  byId("title").append(data.title);
  for (const note of data.notes) byId("notes").append(element("li", {}, note));
  const shared = byId("shared"), count = counted(data.shared.length, "setting");
  shared.hidden = !data.shared.length;
  shared.querySelector("summary").append(runs.length > 1 ? `${count} in common` : count);
  for (const [key, value] of data.shared) {
    const cells = [element("th", { title: key }, key), element("td", { title: value }, String(value))];
    shared.querySelector("tbody").append(element("tr", {}, ...cells));
  }
  for (const [, label, color] of ACTIVITIES) byId("activities").append(element("span", {}, swatch(color), label));
}

function refresh() {
  document.documentElement.dataset.theme = byId("theme").value || (systemIsDark.matches ? "dark" : "light");
  const all = isGrouped() ? groups : runs, shown = drawn().length;
  const count = counted(runs.length, "run") + (isGrouped() ? ` in ${counted(groups.length, "group")}` : "");
  const part = shown < all.length ? `, ${shown} drawn` : "";
  byId("subtitle").textContent = `${count}${part} · steadyloop report · ${data.written}`;
  assignColors();
  showTables();
  showCharts();
  drawTime();
  drawMedia();
  window.dispatchEvent(new Event("resize")); // The remaining cards share out the row, and Plotly follows.
}

buildHeader();
buildTables();
buildCharts();
for (const id of ["smoothing", "restarts", "checkpoints"]) byId(id).oninput = redrawCharts;
for (const id of ["filter", "grouped", "theme"]) byId(id).oninput = refresh;
systemIsDark.onchange = refresh;
byId("log").oninput = refitValues;
byId("reset").onclick = resetZoom;
refresh();
