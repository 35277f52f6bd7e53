const TIME_LABELS = { cpu: "CPU time", ops: "Op time" };
const EVERYTHING = { first: 0, last: data.slices - 1, isAtFailure: false };

// What is chosen, and the timeline and flame graph that follow from it.
class Explorer {
  constructor() {
    this.timeline = new Timeline();
    this.chooser = new Chooser(this.timeline, (first, last) => this.update({ first, last, isAtFailure: false }));
    this.flame = new Flame();
    byId("to-all").onclick = () => this.update(EVERYTHING);
    byId("to-peak").onclick = () => this.update({ first: this.timeline.peak, last: this.timeline.peak, isAtFailure: false });
    byId("to-failure").onclick = () => this.goToFailure();
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.update({ source: this.source });
    const options = data.scopes.map((scope, at) => element("option", { value: at, disabled: !sourcesOf(scope).length }, scope.name));
    byId("scopes").append(...options);
    byId("scopes").hidden = options.length < 2;
    byId("scopes").value = sourcesOf(data.scopes[data.opening.scope]).length ? data.opening.scope : 0;
    byId("scopes").onchange = () => this.chooseScope();
    Object.assign(this, { stacking: "site", measure: "live" }, EVERYTHING);
    this.chooseScope(data.opening.device);
    if (this.timeline.failure) this.goToFailure();
  }

  // Another process keeps the device, or the kind of time, if it has that too.
  chooseScope(device) {
    const scope = data.scopes[byId("scopes").value];
    const alike = this.source && !this.timeline.isMemory ? scope.times : scope.devices;
    this.update({ scope, source: alike.find(({ name }) => name === (device ?? this.source?.name)) ?? alike[0] ?? sourcesOf(scope)[0] });
  }

  goToFailure() {
    const { slice } = this.timeline.failure;
    this.update({ first: slice, last: slice, isAtFailure: true, measure: "live" });
  }

  update(changes) {
    Object.assign(this, changes);
    const { scope, source, timeline } = this;
    const isMemory = scope.devices.includes(source);
    const stackings = this.stackings(isMemory), measures = this.measures(isMemory);
    const isOffered = (options, value) => options.some(([each, , why]) => each === value && !why);
    if (!isOffered(stackings, this.stacking)) this.stacking = "site";
    if (!isOffered(measures, this.measure) || (changes.source && !isMemory)) this.measure = isMemory ? "live" : source.name;
    if (changes.source || changes.stacking) {
      timeline.show(scope, source, this.stacking);
      showSegments(isMemory && scope.segments[source.name], source);
    }
    if (this.isAtFailure && timeline.failure?.slice !== this.first) Object.assign(this, EVERYTHING);
    timeline.mark(this.first, this.last, this.isAtFailure);
    this.chooser.continueFrom(this.first, this.last, timeline.moment);
    this.showChoices(stackings, measures);
    this.showFlame();
  }

  stackings(isMemory) {
    if (!isMemory) return [];
    const { rows } = this.source;
    const byCategory = ["category", "By category", !rows.some((row) => row.category) && "Record with --tensors"];
    return [["site", "By line"], byCategory, ...(rows.some((row) => row.domain !== "tensor") ? [["domain", "By kind"]] : [])];
  }

  measures(isMemory) {
    const sizes = [["live", "Live"], ["allocated", "Allocated"], ["leaked", "Leaked", !data.leaked.length && "No line keeps growing"]];
    const times = this.scope.times.map(({ name }) => [name, TIME_LABELS[name]]);
    return [...(isMemory ? sizes : []), ...(times.length ? times : [["cpu", "Time", "Record with --cpu or --ops"]])];
  }

  showChoices(stackings, measures) {
    const { isMemory, failure } = this.timeline, { devices, times } = this.scope;
    const sources = [...devices.map((each) => [each, each.name]), ...times.map((each) => [each, TIME_LABELS[each.name]])];
    const live = data.has_heap && this.source.name === "cpu" ? "Live tensors and heap" : "Live tensors";
    byId("timeline-title").textContent = isMemory ? `${live} on ${this.source.name}` : TIME_LABELS[this.source.name];
    byId("to-failure").hidden = !failure;
    byId("to-peak").hidden = !isMemory;
    choice("devices", sources.length > 1 ? sources : [], this.source, (source) => this.update({ source }));
    choice("stacking", stackings, this.stacking, (stacking) => this.update({ stacking }));
    choice("measures", measures, this.measure, (measure) => this.update({ measure }));
  }

  // Gives the paths with their values, and the words for what they add up to.
  weighed() {
    const { measure, first, last } = this, { rows } = this.source;
    const range = `from ${clock(first)} to ${clock(last + 1)}`;
    const over = (own, series, from, to) => own.map((row) => [row.path, sumRuns(row[series], from, to)]);
    if (measure === "leaked") return [data.leaked, "live at the end, in the lines of the table of leaks"];
    if (measure === "allocated") return [over(rows, "allocated", first, last), `allocated ${range}`];
    if (measure !== "live") return [over(this.scope.times.find(({ name }) => name === measure).rows, "time", first, last), `spent ${range}`];
    if (this.isAtFailure) return [over(rows, "failure", 0, 0), `live at the failure, at ${seconds(this.timeline.failure.seconds)}`];
    const { moment, peak } = this.timeline;
    return [over(rows, "live", moment, moment), `live at ${clock(moment)}${moment === peak ? ", the peak" : first < last ? `, the most ${range}` : ""}`];
  }

  showFlame() {
    const [weighed, words] = this.weighed(), format = this.measure in TIME_LABELS ? duration : estimated;
    this.flame.show(weighed, format);
    byId("selection").replaceChildren(element("b", {}, format(this.flame.root.value)), ` ${words}`);
  }
}

const sourcesOf = (scope) => [...scope.devices, ...scope.times];

showOpening();
showGrowth(data.growth);
showSplits(data.splits);
if (data.findings[0]?.is_of_memory) byId("growth-section").after(byId("splits-section"));
showRanked("lines", "Line");
showRanked("ops", "Op");
const hasCharts = sourcesOf(data.scopes[0]).length > 0;
byId("nothing").hidden = hasCharts;
byId("timeline-section").hidden = byId("flame-section").hidden = !hasCharts;
const explorer = hasCharts && new Explorer();
