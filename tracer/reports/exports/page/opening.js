const OUTCOMES = { found: "yes", clear: "no", undecided: "undecided", not_checked: "not checked" };

// The terminal sets a command between backticks.
const withCommands = (words) => words.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));

function findingCard(finding, at) {
  const line = finding.place && element("p", { className: "line" }, element("b", {}, finding.place), finding.source && element("code", {}, finding.source));
  // The first finding's summary is the page's heading.
  const heading = at > 0 && element("h2", {}, `${finding.cause}: ${finding.summary}`);
  const cure = element("p", { className: "cure" }, element("b", {}, "Cure: "), ...withCommands(finding.advice));
  return element("li", {}, heading, line, ...finding.evidence.map((words) => element("p", {}, words)), cure);
}

function showOpening() {
  const more = data.finding_count - data.findings.length;
  const checks = data.checks.filter(([, outcome]) => !data.findings.length || outcome === "undecided");
  document.title = `tensorsnoop: ${data.title}`;
  byId("about").textContent = data.title;
  byId("headline").textContent = data.headline;
  byId("headline").className = data.findings.length ? "alarm" : "";
  byId("findings").append(...data.findings.map(findingCard));
  if (more) byId("findings").after(note(`${count(more)} more are in tensorsnoop explain --json.`));
  for (const [title, outcome, evidence] of checks) {
    byId("checks").append(element("dt", {}, title), element("dd", {}, `${OUTCOMES[outcome]}: ${evidence}`));
  }
  byId("notes").append(...data.notes.map((words) => element("li", {}, ...withCommands(words))));
  byId("estimate").hidden = !data.estimate;
}
