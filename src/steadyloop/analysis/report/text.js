// Make elements and word numbers and names. Users' text enters the page only as text nodes.
"use strict";

const LONG = 32; // characters from which a name is shortened, and at which a tooltip's lines break

const byId = (id) => document.getElementById(id);
const quiet = (text) => element("span", { className: "quiet" }, text);
const whole = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Show a message in a node, or hide the node if there is none.
function say(node, message) {
  Object.assign(node, { textContent: message, hidden: !message });
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Number((seconds / size).toPrecision(3))} ${unit}`;
}

// Numbers, then text, then blanks, whichever way the column is sorted.
function compare(one, other, sign) {
  const rank = (value) => (value === null ? 2 : typeof value === "number" ? 0 : 1);
  if (rank(one) !== rank(other) || one === null) return rank(one) - rank(other);
  return sign * (rank(one) ? one.localeCompare(other, "en", { numeric: true }) : one - other);
}

// Shorten the long texts among some values to the words in which they differ. Different texts stay different.
function shortened(values) {
  const long = [...new Set(values)].filter((value) => typeof value === "string" && value.length > LONG);
  if (long.length < 2) return values;
  // A word ends with its separator. The dash of 1e-3 is none, and a word that has none for long is cut up.
  const split = long.map((text) => text.match(/(?:\de-\d|[^-_/\\, ]){1,24}[-_/\\, ]*|[-_/\\, ]+/gu));
  const bare = (word) => word.replace(/[-_/\\, ]+$/, "");
  const marked = split.map((words) => {
    const seen = new Map();
    return words.map(bare).map((word) => `${seen.set(word, (seen.get(word) ?? 0) + 1).get(word)} ${word}`);
  });
  const having = new Map();
  for (const word of marked.flat()) having.set(word, (having.get(word) ?? 0) + 1);
  const labels = split.map((words, row) => {
    const differs = marked[row].map((word) => having.get(word) < long.length);
    // A number means nothing without the word before it.
    const kept = differs.map((own, index) => own || (differs[index + 1] && /^\d/.test(words[index + 1])));
    if (!kept.includes(true)) kept[kept.length - 1] = true;
    const parts = words.map((word, index) => (!kept[index] ? "…" : kept[index + 1] ? word : bare(word)));
    return parts.join("").replace(/…+/g, "…");
  });
  const uses = new Map();
  for (const label of [...labels, ...new Set(values)]) uses.set(label, (uses.get(label) ?? 0) + 1);
  const short = new Map(long.map((text, row) => [text, uses.get(labels[row]) > 1 ? text : labels[row]]));
  return values.map((value) => short.get(value) ?? value);
}
