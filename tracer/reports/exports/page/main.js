const TIME_LABELS = { cpu: "CPU time", ops: "Op time" };

function showVerdict() {
  const [about, ...notes] = data.notes;
  const [headline, ...parts] = data.verdict;
  const worst = data.leaks.find((leak) => leak.kind !== "levelled_off");
  if (data.devices_left_out) notes.push(`${count(data.devices_left_out)} devices with lower peaks are left out; see --device`);
  document.title = `tensorsnoop: ${about}`;
  byId("about").textContent = about;
  byId("verdict").textContent = headline.replace(/[.:]$/, "");
  byId("parts").textContent = parts.join("\n");
  byId("notes").append(...notes.map((words) => element("li", {}, words)));
  byId("estimate").hidden = !data.estimate;
  byId("text").textContent = data.text.join("\n");
  byId("text-section").hidden = !data.text.length;
  if (worst) {
    const rate = ` gains ${estimated(worst.bytes_per_second)}/s on ${worst.device} `;
    byId("worst").append(element("b", {}, worst.place), rate, worst.source ? element("code", {}, worst.source) : "");
  }
}

// What is chosen, and the timeline and flame graph that follow from it.
class Explorer {
  constructor(source) {
    this.timeline = new Timeline((first, last) => this.update({ first, last }));
    this.flame = new Flame();
    const everything = { first: 0, last: data.slices - 1 };
    byId("to-all").onclick = () => this.update(everything);
    byId("to-peak").onclick = () => this.update({ first: this.timeline.peak, last: this.timeline.peak });
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.update({ source: this.source });
    this.update({ source, stacking: "site", measure: data.devices.length ? "live" : source.name, ...everything });
  }

  update(changes) {
    Object.assign(this, changes);
    const hasCategories = this.source.rows.some((row) => row.category);
    const hasLeaks = this.source.rows.some((row) => row.leaks);
    if (!hasCategories) this.stacking = "site";
    if (!hasLeaks && this.measure === "leaked") this.measure = "live";
    if (changes.source || changes.stacking) this.timeline.show(this.source, this.stacking);
    this.timeline.mark(this.first, this.last);
    this.showChoices(hasCategories, hasLeaks);
    this.showFlame();
  }

  showChoices(hasCategories, hasLeaks) {
    const { isMemory } = this.timeline;
    const devices = data.devices.length > 1 ? data.devices.map((device) => [device, device.name]) : [];
    const stackings = [["site", "By line"], ["category", "By category", !hasCategories && "Record with --tensors"]];
    const sizes = [["live", "Live"], ["allocated", "Allocated"], ["leaked", "Leaked", !hasLeaks && "No line keeps growing"]];
    const times = data.times.map(({ name }) => [name, TIME_LABELS[name]]);
    const measures = [...(isMemory ? sizes : []), ...(times.length ? times : [["cpu", "Time", "Record with --cpu or --ops"]])];
    const live = data.has_heap && this.source.name === "cpu" ? "Live tensors and heap" : "Live tensors";
    byId("timeline-title").textContent = isMemory ? `${live} on ${this.source.name}` : TIME_LABELS[this.source.name];
    choice("devices", devices, this.source, (source) => this.update({ source }));
    choice("stacking", isMemory ? stackings : [], this.stacking, (stacking) => this.update({ stacking }));
    choice("measures", measures, this.measure, (measure) => this.update({ measure }));
  }

  showFlame() {
    const { measure } = this;
    const time = data.times.find(({ name }) => name === measure);
    const rows = (time ?? this.source).rows.filter((row) => measure !== "leaked" || row.leaks);
    const series = time ? "time" : measure === "allocated" ? "allocated" : "live";
    const format = time ? duration : estimated;
    let { first, last } = this;
    let when = `from ${clock(first)} to ${clock(last + 1)}`;
    if (series === "live") {
      const moment = highest(totalOf(rows, "live"), first, last);
      const isPeak = measure === "live" && moment === this.timeline.peak;
      when = `at ${clock(moment)}${isPeak ? ", the peak" : first < last ? `, the most ${when}` : ""}`;
      first = last = moment;
    }
    this.flame.show(rows.map((row) => [row.path, sumRuns(row[series], first, last)]), format);
    const what = time ? "spent" : measure === "leaked" ? "held by leaking lines" : measure;
    byId("selection").replaceChildren(element("b", {}, format(this.flame.root.value)), ` ${what} ${when}`);
  }
}

showVerdict();
showLeaks();
showOps();
const leaking = data.devices.find((device) => device.rows.some((row) => row.leaks));
const opening = leaking ?? data.devices[0] ?? data.times[0];
byId("nothing").hidden = Boolean(opening);
byId("timeline-section").hidden = byId("flame-section").hidden = !opening;
if (opening) new Explorer(opening);
