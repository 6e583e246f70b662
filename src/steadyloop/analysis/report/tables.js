// Build the tables of runs and of groups, and the list of failures.
"use strict";

function cellText(value, kind) {
  if (value === null) return "–";
  if (typeof value !== "number") return value;
  if (kind === "duration") return duration(value);
  if (kind === "count") return whole(value);
  return String(Number.isInteger(value) || kind === "setting" ? value : Number(value.toPrecision(5)));
}

// Long text wraps. Cutting it off could hide the very part that differs.
const fitting = (text, ...before) => element("div", { className: text.length > 20 ? "long" : "" }, ...before, text);

function buildTable(id, rows, columns) {
  const { tHead, tBodies: [body] } = byId(id);
  const all = element("input", { type: "checkbox", ariaLabel: `Show all ${id}` });
  const choose = (chosen, shown) => {
    for (const row of chosen) row.shown = row.box.checked = shown;
    all.checked = rows.every((row) => row.shown);
    refresh();
  };
  all.checked = rows.every((row) => row.shown);
  all.onchange = () => choose(rows, all.checked);
  const short = columns.map(({ kind }, index) => {
    const values = rows.map((row) => ({ name: row.label, parent: row.origin })[kind] ?? row.cells[index]);
    return kind === "setting" || kind === "parent" ? shortened(values) : values;
  });
  rows.forEach((row, place) => {
    row.box = element("input", { type: "checkbox", checked: row.shown, ariaLabel: `Show ${row.name}` });
    row.box.onchange = () => choose([row], row.box.checked);
    row.swatch = element("span");
    const cells = columns.map(({ kind }, index) => {
      const text = fitting(cellText(short[index][place], kind), kind === "name" ? row.swatch : "");
      const cell = element("td", { title: row.cells[index] ?? "" }, text);
      if (kind === "status") cell.dataset.status = row.cells[index];
      return cell;
    });
    body.append((row.row = element("tr", {}, element("td", {}, row.box), ...cells)));
  });
  const heads = columns.map(({ title, kind }, index) => {
    const button = element("button", { type: "button", className: title.length > LONG ? "long" : "" }, title);
    const head = element("th", { className: kind, title }, button);
    head.onclick = () => {
      const sign = head.ariaSort === "ascending" ? -1 : 1;
      for (const other of heads) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((one, other) => compare(one.cells[index], other.cells[index], sign));
      for (const row of rows) body.append(row.row);
      drawTime();
    };
    return head;
  });
  tHead.append(element("tr", {}, element("th", {}, all), ...heads));
}

function buildTables() {
  buildTable("runs", runs, data.columns);
  for (const group of groups) {
    const leftOut = group.leftOut.map(({ run, reason }) => `${run.label} (${reason})`).join(", ");
    const members = group.members.map((run) => run.label).join(", ");
    group.cells = [group.name, group.members.length, leftOut || null, members || null];
  }
  const columns = [["group", "name"], ["runs", "count"], ["left out", "text"], ["averaged", "text"]];
  buildTable("groups", groups, columns.map(([title, kind]) => ({ title, kind })));
  byId("grouping").hidden = !groups.length;
  const leftOut = groups.reduce((count, group) => count + group.leftOut.length, 0);
  byId("band").append(
    `Each line is the mean of a group's finished runs, which differ only in ${data.over.join(" and ")}, at the steps `,
    "that all of them have. Its band is one sample deviation to either side, not a confidence interval.",
    leftOut ? ` Left out, as unfinished, replaced or duplicate: ${counted(leftOut, "run")}.` : "",
  );
  for (const { name, label, ending } of runs.filter((run) => run.ending?.error)) {
    const where = ` ${endingText(ending)}${ending.place && `, at ${ending.place}`}`;
    const who = element("strong", { title: name }, label);
    byId("failures").append(element("li", {}, who, where, element("pre", {}, ending.error)));
  }
}

function showTables() {
  byId("runs").parentNode.hidden = isGrouped();
  byId("groups").parentNode.hidden = byId("band").hidden = !isGrouped();
  for (const row of isGrouped() ? groups : runs) row.swatch.replaceChildren(swatch(row.color));
}
