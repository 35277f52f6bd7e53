const COLOURS = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#76b7b2", "#edc948", "#b07aa1", "#ff9da7", "#9c755f"];
const GREY = "#b4bac4";
const LAYER_KEYS = {
  category: ["parameter", "optimizer_state", "gradient", "input", "activation", "temporary", "autograd_detail"],
  domain: ["tensor", "pinned", "numpy", "python", "malloc", "mmap"],
};
const GPU_LINES = {
  reserved: { label: "reserved by the allocator", colour: "ink" },
  driver: { label: "with the driver's memory outside it", colour: "muted", dash: [5, 3] },
};
const NARROW_PIXELS = 500;
const SMOOTHED_SECONDS = 0.1;

// A slice may be shorter than the time between two samples, so the chart shows means over longer stretches.
function busyCores(times) {
  const length = Math.min(data.slices / 20, Math.ceil(SMOOTHED_SECONDS / sliceSeconds));
  return times.map((_, slice) => {
    const stretch = times.slice(slice - (slice % length), slice - (slice % length) + length);
    return stretch.reduce((a, b) => a + b) / 1e9 / (stretch.length * sliceSeconds);
  });
}

// Live bytes or time, stacked from the bottom up.
class Timeline {
  constructor() {
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(byId("timeline"));
  }

  size() {
    return { width: byId("timeline").clientWidth, height: 230 };
  }

  layersOf(source, stacking) {
    const keys = LAYER_KEYS[stacking] ?? source.sites.keys();
    const layers = [...keys, null]
      .map((key, at) => {
        const rows = source.rows.filter((row) => row[stacking] === key);
        return {
          label: stacking === "site" ? (source.sites[key] ?? "other lines") : (key ?? "unknown").replace("_", " "),
          colour: key === null ? GREY : COLOURS[at],
          values: totalOf(rows, this.isMemory ? "live" : "time"),
          atFailure: rows.reduce((sum, row) => sum + (row.failure?.[1] ?? 0), 0),
        };
      })
      .filter((layer) => layer.values.some(Boolean));
    // The steadiest go at the bottom, where a leak is a wedge and does not ride on each step's rise and fall.
    const roughness = ({ values }) => values.reduce((sum, value, at) => sum + Math.abs(value - (values[at - 1] ?? value)), 0) / Math.max(...values);
    return layers.sort((a, b) => roughness(a) - roughness(b));
  }

  show(scope, source, stacking) {
    const style = getComputedStyle(document.body);
    this.colours = Object.fromEntries(["ink", "muted", "rule", "alarm", "card"].map((n) => [n, style.getPropertyValue(`--${n}`)]));
    this.scope = scope;
    this.isMemory = scope.devices.includes(source);
    this.failure = this.isMemory ? scope.failures[source.name] : undefined;
    this.layers = this.layersOf(source, stacking);
    this.totals = new Array(data.slices).fill(0);
    const tops = this.layers.map(({ values }) => (this.totals = this.totals.map((sum, at) => sum + values[at])));
    this.peak = highest(this.totals);
    const gpuLines = (this.isMemory && scope.gpus[source.name]) || {};
    this.lines = Object.entries(gpuLines).map(([name, values]) => ({ ...GPU_LINES[name], values }));
    this.hasRss = this.isMemory && scope.rss.some(Boolean) && !this.lines.length;
    // On one axis, an RSS that is mostly libraries would flatten the tensors.
    this.rssApart = source.name !== "cpu" || Math.max(...scope.rss) > 3 * this.totals[this.peak];

    // A point is where a slice begins, so the last one is there twice.
    const closed = (values) => [...values, values.at(-1)];
    const times = Array.from({ length: data.slices + 1 }, (_, slice) => timeOf(slice));
    const areas = tops.reverse().map((values) => (this.isMemory ? values : busyCores(values)));
    const series = [...areas, scope.rss, ...this.lines.map(({ values }) => values)].map(closed);
    this.plot?.destroy();
    this.plot = new uPlot(this.options(), [times, ...series], byId("timeline"));
    this.marker = this.plot.over.appendChild(element("div", { className: "chosen" }));
  }

  axes() {
    const { muted, rule } = this.colours;
    const axis = { stroke: muted, font: "12px system-ui", ticks: { show: false }, grid: { stroke: rule, width: 1 } };
    const isNarrow = () => byId("timeline").clientWidth < NARROW_PIXELS;
    const side = { ...axis, size: () => (isNarrow() ? 68 : 84) };
    const labels = (unit) => (_, ticks, __, ___, step) => ticks.map((tick) => `${tick.toFixed(decimalsFor(step))} ${unit}`);
    const round = Array.from({ length: 60 }, (_, at) => [1, 2, 5][at % 3] * 10 ** (Math.floor(at / 3) - 9));
    const bytes = { ...side, values: (_, ticks) => ticks.map(size), incrs: Array.from({ length: 64 }, (_, power) => 2 ** power) };
    return [
      { ...axis, size: 28, space: 60 + 7 * decimalsFor(data.seconds), incrs: round, grid: { show: false }, values: labels("s") },
      this.isMemory ? bytes : { ...side, incrs: round, values: labels("cores") },
      { ...bytes, scale: "rss", side: 1, grid: { show: false }, show: this.hasRss && this.rssApart },
    ];
  }

  options() {
    const paths = uPlot.paths.stepped({ align: 1 });
    const areas = this.layers.map(({ colour }) => ({ fill: colour, width: 0, paths, points: { show: false } })).reverse();
    const rss = { stroke: this.colours.ink, width: 1.5, dash: [5, 3], scale: this.rssApart ? "rss" : "y", points: { show: false }, show: this.hasRss };
    const lines = this.lines.map(({ colour, dash }) => ({ stroke: this.colours[colour], width: 1.5, dash, paths, points: { show: false } }));
    const range = (_, least, most) => [0, 1.18 * (most || 1)];
    const hover = ({ cursor }) => this.chosen && this.showLegend(cursor.left >= 0 && this.isMemory ? this.sliceAt(cursor.left) : null);
    return {
      ...this.size(),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { range }, rss: { range } },
      series: [{}, ...areas, rss, ...lines],
      axes: this.axes(),
      hooks: { draw: [(plot) => this.drawSteps(plot), (plot) => this.drawMoments(plot)], setCursor: [hover] },
    };
  }

  drawSteps(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    Object.assign(ctx, { fillStyle: this.colours.muted, globalAlpha: 0.3 });
    for (const start of this.scope.steps?.starts ?? []) {
      ctx.fillRect(Math.round(plot.valToPos(start, "x", true)), bbox.top, uPlot.pxRatio, bbox.height + 4 * uPlot.pxRatio);
    }
    ctx.restore();
  }

  // The words go towards the middle, on a halo that keeps them readable over the areas.
  drawLabel({ ctx, bbox }, words, x, y, colour) {
    const scale = uPlot.pxRatio, toLeft = x > bbox.left + bbox.width / 2;
    Object.assign(ctx, { font: `600 ${12 * scale}px system-ui`, textBaseline: "bottom", textAlign: toLeft ? "right" : "left" });
    Object.assign(ctx, { fillStyle: colour, strokeStyle: this.colours.card, lineWidth: 3 * scale, lineJoin: "round" });
    ctx.setLineDash([]);
    ctx.strokeText(words, x + (toLeft ? -7 : 7) * scale, y);
    ctx.fillText(words, x + (toLeft ? -7 : 7) * scale, y);
  }

  drawMoments(plot) {
    if (!this.isMemory) return;
    const { ctx, bbox } = plot, scale = uPlot.pxRatio, bytes = this.totals[this.peak];
    const [x, y] = [plot.valToPos(timeOf(this.peak + 0.5), "x", true), plot.valToPos(bytes, "y", true)];
    ctx.save();
    this.drawLabel(plot, `peak ${estimated(bytes)}`, x, y - 3 * scale, this.colours.ink);
    ctx.beginPath();
    ctx.arc(x, y, 3.5 * scale, 0, 2 * Math.PI);
    ctx.fill();
    if (this.failure) {
      const at = plot.valToPos(this.failure.seconds, "x", true);
      this.drawLabel(plot, this.failure.label, at, bbox.top, this.colours.alarm);
      ctx.fillRect(at - scale, bbox.top - 12 * scale, 2 * scale, bbox.height + 12 * scale);
    }
    ctx.restore();
  }

  sliceAt(left) {
    return Math.max(0, Math.min(data.slices - 1, Math.floor((left / this.plot.over.clientWidth) * data.slices)));
  }

  mark(first, last, isAtFailure = false) {
    this.chosen = [first, last, isAtFailure];
    Object.assign(this.marker.style, { left: percent(first, data.slices), width: percent(last - first + 1, data.slices) });
    this.marker.hidden = isAtFailure || last - first + 1 === data.slices;
    this.moment = highest(this.totals, first, last);
    this.showLegend(null);
  }

  // Time adds up, so its legend is of the whole selection.
  timeItems(first, last) {
    const sum = (values) => values.slice(first, last + 1).reduce((a, b) => a + b, 0);
    const total = sum(this.totals);
    const layers = this.layers.map((layer) => [layer, sum(layer.values)]).sort((a, b) => b[1] - a[1]);
    const items = layers.map(([{ colour, label }, time]) => legendItem(colour, "", label, `${duration(time)}, ${share(time, total)}`));
    return [...items, legendItem("none", "", `total from ${clock(first)} to ${clock(last + 1)}`, duration(total))];
  }

  memoryItems(slice, isAtFailure) {
    const valueOf = (layer) => (isAtFailure ? layer.atFailure : layer.values[slice]);
    // A slice has the highest level of each line, which need not be that of the failure.
    const level = (values) => (isAtFailure ? "" : values[slice] ? size(values[slice]) : "-");
    const layers = [...this.layers].reverse();
    const items = layers.map((layer) => legendItem(layer.colour, "", layer.label, estimated(valueOf(layer))));
    const total = layers.reduce((sum, layer) => sum + valueOf(layer), 0);
    items.push(legendItem("none", "", `total at ${isAtFailure ? "the failure" : clock(slice)}`, estimated(total)));
    if (this.hasRss) items.push(legendItem(this.colours.ink, "line", this.rssApart ? "RSS (right axis)" : "RSS", level(this.scope.rss)));
    return [...items, ...this.lines.map(({ colour, label, values }) => legendItem(this.colours[colour], "line", label, level(values)))];
  }

  // `hovered` is the slice under the mouse, if there is one.
  showLegend(hovered) {
    const [first, last, isAtFailure] = this.chosen, { steps } = this.scope;
    const items = this.isMemory ? this.memoryItems(hovered ?? this.moment, isAtFailure && hovered === null) : this.timeItems(first, last);
    if (steps) {
      const label = steps.stride > 1 ? `steps, one in ${count(steps.stride)} marked` : "steps";
      items.push(legendItem(this.colours.muted, "tick", label, count(steps.count)));
    }
    if (this.failure) items.push(legendItem(this.colours.alarm, "tick", this.failure.label, `at ${seconds(this.failure.seconds)}`));
    byId("legend").replaceChildren(...items);
  }
}
