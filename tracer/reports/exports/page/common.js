"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so nothing from a trace is ever parsed as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

const note = (words) => words && element("p", { className: "muted" }, words);
const code = (words) => words && element("p", {}, element("code", {}, words));
const capitalized = (words) => words[0].toUpperCase() + words.slice(1);

// The terminal's figures come from Python, which rounds an exact half to the even digit where toFixed rounds it up.
function fixed(number, digits) {
  const isHalf = (Math.abs(number) * 2 ** (digits + 1)) % 2 === 1;
  return (isHalf ? (2 * Math.round((number * 10 ** digits) / 2)) / 10 ** digits : number).toFixed(digits);
}

function size(bytes) {
  const power = [6, 5, 4, 3, 2, 1].find((each) => Math.abs(bytes) >= 1024 ** each);
  return power ? `${fixed(bytes / 1024 ** power, 1)} ${"KMGTPE"[power - 1]}iB` : `${fixed(bytes, 0)} B`;
}

function duration(nanoseconds) {
  const units = [[3600e9, "h"], [60e9, "min"], [1e9, "s"], [1e6, "ms"], [1e3, "us"]];
  const [scale, unit] = units.find(([least]) => nanoseconds >= least) ?? [1, "ns"];
  return `${fixed(nanoseconds / scale, scale > 1 ? 1 : 0)} ${unit}`;
}

const estimated = (bytes) => (data.estimate ? "~" : "") + size(bytes);
const count = (number) => number.toLocaleString("en-US");
const share = (part, whole) => `${fixed((part / (whole || 1)) * 100, 1)}%`;
const percent = (part, whole) => `${(100 * part) / whole}%`;
const sliceSeconds = data.seconds / data.slices;
const timeOf = (slice) => data.start + slice * sliceSeconds;

// Gives as many decimals as tell apart two numbers that differ by a step.
const decimalsFor = (step) => Math.min(9, Math.max(0, Math.ceil(-Math.log10(step) - 1e-9)));
const seconds = (time) => `${time.toFixed(decimalsFor(sliceSeconds))} s`;
const clock = (slice) => seconds(timeOf(slice));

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

function swatch(colour, className = "") {
  return element("i", { className, style: `background: ${colour}` });
}

function legendItem(colour, className, label, value) {
  return element("li", {}, swatch(colour, className), element("span", {}, label), element("b", {}, value));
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
