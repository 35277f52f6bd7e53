"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so nothing from a trace is ever parsed as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

function size(bytes) {
  if (Math.abs(bytes) < 1024) return `${Math.round(bytes)} B`;
  const power = Math.min(6, Math.floor(Math.log2(Math.abs(bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTPE"[power - 1]}iB`;
}

function duration(nanoseconds) {
  const units = [[3600e9, "h"], [60e9, "min"], [1e9, "s"], [1e6, "ms"], [1e3, "µs"]];
  const [scale, unit] = units.find(([least]) => nanoseconds >= least) ?? [1, "ns"];
  return `${(nanoseconds / scale).toFixed(scale > 1 ? 1 : 0)} ${unit}`;
}

const estimated = (bytes) => (data.estimate ? "~" : "") + size(bytes);
const count = (number) => number.toLocaleString("en-US");
const share = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const sliceSeconds = data.seconds / data.slices;
const timeOf = (slice) => data.start + slice * sliceSeconds;

// With as many digits as tell one slice from the next.
function clock(slice) {
  return `${timeOf(slice).toFixed(Math.min(9, Math.max(0, Math.ceil(-Math.log10(sliceSeconds)))))} s`;
}

// A series is stored as pairs of a length and the value that is repeated.
function addRuns(runs, totals) {
  for (let at = 0, slice = 0; at < runs.length; at += 2) {
    for (const stop = slice + runs[at]; slice < stop; slice++) totals[slice] += runs[at + 1];
  }
  return totals;
}

function sumRuns(runs, first, last) {
  let sum = 0;
  for (let at = 0, slice = 0; slice <= last; slice += runs[at], at += 2) {
    sum += runs[at + 1] * Math.max(0, Math.min(slice + runs[at], last + 1) - Math.max(slice, first));
  }
  return sum;
}

function totalOf(rows, series) {
  return rows.reduce((totals, row) => addRuns(row[series], totals), new Array(data.slices).fill(0));
}

function highest(totals, first = 0, last = data.slices - 1) {
  const part = totals.slice(first, last + 1);
  return first + part.indexOf(Math.max(...part));
}

// Options are [value, label], with a third item that says why where one cannot be chosen.
function choice(id, options, current, choose) {
  const hadFocus = byId(id).contains(document.activeElement);
  const buttons = options.map(([value, label, why]) => {
    const properties = { ariaPressed: String(value === current), disabled: Boolean(why), title: why || "" };
    return element("button", { ...properties, onclick: () => choose(value) }, label);
  });
  byId(id).replaceChildren(...buttons);
  if (hadFocus) buttons.find((button) => button.ariaPressed === "true").focus();
}
