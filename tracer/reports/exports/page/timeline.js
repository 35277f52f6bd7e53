const COLOURS = ["#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#76b7b2", "#edc948", "#b07aa1", "#ff9da7", "#9c755f"];
const GREY = "#b4bac4";
const CATEGORIES = ["parameter", "optimizer_state", "gradient", "input", "activation", "temporary", "autograd_detail"];
const GPU_LINES = {
  reserved: { label: "reserved by the allocator", colour: "ink" },
  driver: { label: "with the driver's memory outside it", colour: "muted", dash: [5, 3] },
};

// Live bytes, or in a recording that has none CPU time, stacked from the bottom up.
class Timeline {
  constructor(onSelect) {
    this.onSelect = onSelect;
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(byId("timeline"));
  }

  size() {
    return { width: byId("timeline").clientWidth, height: 230 };
  }

  layersOf(source, stacking) {
    const keys = stacking === "site" ? source.sites.keys() : CATEGORIES;
    const layers = [...keys, null]
      .map((key, at) => ({
        label: stacking === "site" ? (source.sites[key] ?? "other lines") : (key ?? "unknown").replace("_", " "),
        colour: key === null ? GREY : COLOURS[at],
        values: totalOf(source.rows.filter((row) => row[stacking] === key), this.isMemory ? "live" : "time"),
      }))
      .filter((layer) => layer.values.some(Boolean));
    // The steadiest go at the bottom, where a leak is a wedge and does not ride on each step's rise and fall.
    const roughness = ({ values }) => values.reduce((sum, value, at) => sum + Math.abs(value - (values[at - 1] ?? value)), 0) / Math.max(...values);
    return layers.sort((a, b) => roughness(a) - roughness(b));
  }

  show(source, stacking) {
    const style = getComputedStyle(document.body);
    this.colours = Object.fromEntries(["ink", "muted", "rule", "alarm"].map((n) => [n, style.getPropertyValue(`--${n}`)]));
    this.isMemory = data.devices.includes(source);
    this.format = this.isMemory ? estimated : (time) => `${(time / 1e9 / sliceSeconds).toFixed(1)} cores`;
    this.layers = this.layersOf(source, stacking);
    this.totals = new Array(data.slices).fill(0);
    const tops = this.layers.map(({ values }) => (this.totals = this.totals.map((sum, at) => sum + values[at])));
    this.peak = highest(this.totals);
    this.lines = Object.entries(data.gpus[source.name] ?? {}).map(([name, values]) => ({ ...GPU_LINES[name], values }));
    this.hasRss = data.rss.some(Boolean) && !this.lines.length;
    // On one axis, an RSS that is mostly libraries would flatten the tensors.
    this.rssApart = source.name !== "cpu" || !this.isMemory || Math.max(...data.rss) > 3 * this.totals[this.peak];

    // A point is where a slice begins, so the last one is there twice.
    const closed = (values) => [...values, values.at(-1)];
    const times = Array.from({ length: data.slices + 1 }, (_, slice) => timeOf(slice));
    this.plot?.destroy();
    this.plot = new uPlot(this.options(), [times, ...[...tops.reverse(), data.rss, ...this.lines.map(({ values }) => values)].map(closed)], byId("timeline"));
    this.marker = this.plot.over.appendChild(element("div", { className: "chosen" }));
    this.plot.over.addEventListener("mousedown", (event) => this.follow(event));
  }

  options() {
    const { ink, muted, rule } = this.colours;
    const paths = uPlot.paths.stepped({ align: 1 });
    const areas = this.layers.map(({ colour }) => ({ fill: colour, width: 0, paths, points: { show: false } })).reverse();
    const rss = { stroke: ink, width: 1.5, dash: [5, 3], scale: this.rssApart ? "rss" : "y", points: { show: false }, show: this.hasRss };
    const lines = this.lines.map(({ colour, dash }) => ({ stroke: this.colours[colour], width: 1.5, dash, paths, points: { show: false } }));
    const axis = { stroke: muted, font: "12px system-ui", ticks: { show: false }, grid: { stroke: rule, width: 1 } };
    const labelled = (format) => ({ ...axis, size: 84, values: (_, ticks) => ticks.map((tick) => format(tick)) });
    const bytes = { ...labelled(size), incrs: Array.from({ length: 53 }, (_, power) => 2 ** power) };
    const range = (_, least, most) => [0, 1.18 * (most || 1)];
    return {
      ...this.size(),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { range }, rss: { range } },
      series: [{}, ...areas, rss, ...lines],
      axes: [
        { ...axis, size: 28, space: 80, grid: { show: false }, values: (_, ticks) => ticks.map((tick) => `${count(tick)} s`) },
        this.isMemory ? bytes : labelled(this.format),
        { ...bytes, scale: "rss", side: 1, grid: { show: false }, show: this.hasRss && this.rssApart },
      ],
      hooks: {
        draw: [(plot) => this.drawSteps(plot), (plot) => this.drawPeak(plot)],
        setCursor: [({ cursor }) => this.showLegend(cursor.left >= 0 ? this.sliceAt(cursor.left) : this.moment)],
      },
    };
  }

  drawSteps(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    Object.assign(ctx, { fillStyle: this.colours.muted, globalAlpha: 0.3 });
    for (const start of data.steps?.starts ?? []) {
      ctx.fillRect(Math.round(plot.valToPos(start, "x", true)), bbox.top, uPlot.pxRatio, bbox.height + 4 * uPlot.pxRatio);
    }
    ctx.restore();
  }

  drawPeak(plot) {
    if (!this.isMemory) return;
    const { ctx, bbox } = plot, scale = uPlot.pxRatio, bytes = this.totals[this.peak];
    const [x, y] = [plot.valToPos(timeOf(this.peak + 0.5), "x", true), plot.valToPos(bytes, "y", true)];
    const toLeft = x > bbox.left + bbox.width / 2;
    ctx.save();
    Object.assign(ctx, { fillStyle: this.colours.alarm, font: `600 ${12 * scale}px system-ui`, textBaseline: "bottom" });
    ctx.textAlign = toLeft ? "right" : "left";
    ctx.fillText(`peak ${estimated(bytes)}`, x + (toLeft ? -7 : 7) * scale, y - 3 * scale);
    ctx.beginPath();
    ctx.arc(x, y, 3.5 * scale, 0, 2 * Math.PI);
    ctx.fill();
    ctx.restore();
  }

  sliceAt(left) {
    return Math.max(0, Math.min(data.slices - 1, Math.floor((left / this.plot.over.clientWidth) * data.slices)));
  }

  // From the press of the button to its release, which may be outside the chart.
  follow(press) {
    const sliceOf = (event) => this.sliceAt(event.clientX - this.plot.over.getBoundingClientRect().left);
    const span = (event) => [sliceOf(press), sliceOf(event)].sort((a, b) => a - b);
    const done = new AbortController();
    press.preventDefault();
    addEventListener("mousemove", (event) => this.mark(...span(event)), { signal: done.signal });
    addEventListener("mouseup", (event) => (done.abort(), this.onSelect(...span(event))), { signal: done.signal });
  }

  mark(first, last) {
    const whole = last - first + 1 === data.slices;
    Object.assign(this.marker.style, { left: share(first, data.slices), width: share(last - first + 1, data.slices) });
    this.marker.hidden = whole;
    this.showLegend((this.moment = highest(this.totals, first, last)));
  }

  showLegend(slice = this.peak) {
    const item = (colour, className, label, value) =>
      element("li", { title: label }, element("i", { className, style: `background: ${colour}` }), element("span", {}, label), element("b", {}, value));
    const items = this.layers.map(({ colour, label, values }) => item(colour, "", label, this.format(values[slice])));
    if (this.hasRss) {
      const label = this.rssApart ? "RSS (right axis)" : "RSS";
      items.push(item(this.colours.ink, "line", label, data.rss[slice] ? size(data.rss[slice]) : "-"));
    }
    for (const { colour, label, values } of this.lines) {
      items.push(item(this.colours[colour], "line", label, values[slice] ? size(values[slice]) : "-"));
    }
    if (data.steps) {
      const label = data.steps.stride > 1 ? `steps, one in ${count(data.steps.stride)} marked` : "steps";
      items.push(item(this.colours.muted, "tick", label, count(data.steps.count)));
    }
    items.push(item("none", "", `total at ${clock(slice)}`, this.format(this.totals[slice])));
    byId("legend").replaceChildren(...items);
  }
}
