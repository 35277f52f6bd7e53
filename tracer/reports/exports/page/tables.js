const FIRST_ROWS = 12;
const ACTIVITY_COLOURS = [...COLOURS, "#5f6b7a", GREY];

// Columns are [title, the content of a row's cell, the class of its cells]. On a narrow screen a cell shows its title.
function table(columns, rows) {
  const titles = columns.map(([title, , className = ""]) => element("th", { className }, title));
  const cell = (row) => ([title, content, className = ""]) => {
    const made = element("td", { className }, ...[content(row)].flat());
    made.dataset.title = title.textContent ?? title;
    return made;
  };
  const body = rows.map((row) => element("tr", {}, ...columns.map(cell(row))));
  return element("table", {}, element("thead", {}, element("tr", {}, ...titles)), element("tbody", {}, ...body));
}

function holders(leak) {
  if (!leak.holders) return note("Record with --holders to see.");
  return leak.holders.length ? leak.holders.flatMap((each) => [code(each.text), note(each.advice)]) : note("Nothing was found.");
}

function leaksTable(leaks) {
  const line = (leak) => [
    element("b", {}, leak.place),
    code(leak.source),
    note(leak.ops && `in ${leak.ops}`),
    ...leak.callers.map((caller) => note(`called from ${caller}`)),
  ];
  const columns = [
    ["Growth", (leak) => leak.growth, "number"],
    ["Live", (leak) => [estimated(leak.live_bytes), note(`${leak.live_blocks ? count(leak.live_blocks) : ""} on ${leak.device}`)], "number"],
    ["Kind", (leak) => leak.kind.replaceAll("_", " "), "word"],
    ["Line", line],
    ["Held by", holders],
  ];
  return table(columns, leaks);
}

function showGrowth(growth) {
  byId("growth-section").hidden = byId("text-section").hidden = !growth;
  byId("leaks-section").hidden = !growth?.leaks.length;
  byId("objects-section").hidden = !growth?.objects.length;
  if (!growth) return;
  const parts = growth.parts.map(([amount, title, comment]) => element("li", {}, element("b", {}, amount), element("span", {}, title, note(comment))));
  byId("growth").append(element("p", {}, growth.answer), element("p", {}, growth.heading), element("ul", {}, ...parts));
  const more = growth.leak_count - growth.leaks.length;
  const total = growth.leaks.reduce((sum, leak) => sum + leak.live_bytes, 0);
  const rest = more ? ` ${count(more)} more are in tensorsnoop leaks --json.` : "";
  byId("leaks").append(leaksTable(growth.leaks), note(`Together they have ${estimated(total)} live.${rest}`));
  byId("objects").append(table([["Line", (each) => each.place], ["Objects", (each) => count(each.count), "number"]], growth.objects));
  byId("text").textContent = growth.text.join("\n");
}

function showSplits(splits) {
  byId("splits-section").hidden = !splits;
  if (!splits) return;
  const rows = splits.rows.map(({ name, parts, steps, median_step_ns }) => {
    const total = parts.reduce((a, b) => a + b, 0);
    const shown = parts.map((time, at) => [time, at]).filter(([time]) => time >= 0.005 * total);
    const bar = shown.map(([time, at]) => element("i", { style: `width: ${percent(time, total)}; background: ${ACTIVITY_COLOURS[at]}` }));
    const words = shown.sort((a, b) => b[0] - a[0]).map(([time, at]) => element("span", {}, swatch(ACTIVITY_COLOURS[at]), `${share(time, total)} ${splits.activities[at]}`));
    const pace = steps ? `: ${count(steps)} steps, with a median of ${duration(median_step_ns)}` : "";
    return element("li", {}, element("p", {}, element("b", {}, capitalized(name)), pace), element("div", {}, ...bar), element("p", { className: "muted" }, ...words));
  });
  byId("splits").append(...rows);
}

const MEASURES = [
  ["Self time", "self_ns", duration],
  ["Total time", "total_ns", duration],
  ["Calls", "calls", count],
  ["Wall time", "wall_ns", duration],
  ["CPU time", "cpu_ns", duration],
  ["Allocated within", "bytes", estimated],
];

// A table that sorts by any measure which its rows have. The focus stays on the button that was pressed.
function showRanked(id, title, order, limit = FIRST_ROWS) {
  const { rows, count: all } = data[id];
  const measures = MEASURES.filter(([, key]) => rows.some((row) => key in row));
  byId(`${id}-section`).hidden = !measures.length;
  if (!measures.length) return;
  order ??= measures[0][1];
  const hadFocus = byId(id).contains(document.activeElement);
  const columns = measures.map(([words, key, format]) => [
    element("button", { onclick: () => showRanked(id, title, key, limit), title: "Sort by this" }, words),
    (row) => (key in row ? format(row[key]) : "-"),
    "number",
  ]);
  const sorted = [...rows].sort((a, b) => (b[order] ?? 0) - (a[order] ?? 0));
  const made = table([[title, (row) => [element("code", {}, row.name), note(row.source)], "name"], ...columns], sorted.slice(0, limit));
  const chosen = made.querySelectorAll("th")[1 + measures.findIndex(([, key]) => key === order)];
  chosen.ariaSort = "descending";
  const more = rows.length > limit && element("button", { onclick: () => showRanked(id, title, order, Infinity) }, `Show all ${rows.length}`);
  byId(id).replaceChildren(...[made, more, all > rows.length && note(`These are the largest of ${count(all)}.`)].filter(Boolean));
  if (hadFocus) chosen.firstChild.focus({ preventScroll: true });
}
