const FIRST_OPS = 12;
const note = (words) => words && element("p", { className: "muted" }, words);
const code = (words) => words && element("p", {}, element("code", {}, words));

// Columns are [title, the content of a row's cell, the class of its cells].
function table(columns, rows) {
  const titles = columns.map(([title, , className = ""]) => element("th", { className }, title));
  const cells = (row) => columns.map(([, content, className = ""]) => element("td", { className }, ...[content(row)].flat()));
  const body = rows.map((row) => element("tr", {}, ...cells(row)));
  return element("table", {}, element("thead", {}, element("tr", {}, ...titles)), element("tbody", {}, ...body));
}

function holders(leak) {
  if (!leak.holders) return note("Record with --holders to see.");
  return leak.holders.length ? leak.holders.flatMap((each) => [code(each.text), note(each.advice)]) : note("Nothing was found.");
}

function showLeaks() {
  const line = (leak) => [
    element("b", {}, leak.place),
    code(leak.source),
    note(leak.ops && `in ${leak.ops}`),
    ...leak.callers.map((caller) => note(`called from ${caller}`)),
  ];
  const columns = [
    ["Growth", (leak) => `${estimated(leak.bytes_per_second)}/s`, "number"],
    ["Live", (leak) => [estimated(leak.live_bytes), note(`${leak.live_blocks ? count(leak.live_blocks) : ""} on ${leak.device}`)], "number"],
    ["Kind", (leak) => leak.kind.replaceAll("_", " ")],
    ["Line", line],
    ["Held by", holders],
  ];
  const more = data.leak_count - data.leaks.length;
  byId("leaks").append(table(columns, data.leaks), more ? note(`${count(more)} more are in tensorsnoop leaks --json.`) : "");
  byId("leaks-section").hidden = !data.leaks.length;
  byId("objects").append(table([["Line", (each) => each.place], ["Objects", (each) => count(each.count), "number"]], data.objects));
  byId("objects-section").hidden = !data.objects.length;
}

function showOps(order = data.ops.timed ? "self_ns" : "bytes", limit = FIRST_OPS) {
  const times = [["Calls", "calls", count], ["Self time", "self_ns", duration], ["Total time", "total_ns", duration]];
  const measures = [...(data.ops.timed ? times : []), ["Allocated within", "bytes", estimated]];
  const columns = measures.map(([title, key, format]) => [
    element("button", { onclick: () => showOps(key, limit), title: "Sort by this" }, title),
    (op) => (key in op ? format(op[key]) : "-"),
    "number",
  ]);
  const rows = [...data.ops.rows].sort((a, b) => (b[order] ?? 0) - (a[order] ?? 0));
  const made = table([["Op", (op) => element("code", {}, op.name)], ...columns], rows.slice(0, limit));
  made.querySelectorAll("th")[1 + measures.findIndex(([, key]) => key === order)].ariaSort = "descending";
  const more = rows.length > limit && element("button", { onclick: () => showOps(order, Infinity) }, `Show ${rows.length} ops`);
  const left = data.ops.count > rows.length && note(`These are the largest of ${count(data.ops.count)}.`);
  byId("ops").replaceChildren(...[made, more, left, !data.ops.timed && note("Record with --ops for calls and times.")].filter(Boolean));
  byId("ops-section").hidden = !rows.length;
}
