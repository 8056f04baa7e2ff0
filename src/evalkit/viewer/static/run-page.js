// The page of one run.

/** Return the run's tabs as [name, label, render]. The first, the grid, is kept between renders. */
function listTabs(run) {
  // Scores and classifications would count the waiting trials as missing values.
  const deferWhileLive = (render) =>
    run.live ? () => createElement("p.empty", "These figures appear when the run ends.") : render;
  return [
    ["", "Cases"],
    run.scores.length && ["scores", "Scores", deferWhileLive(renderScores)],
    run.classifications.length && ["classes", "Classes", deferWhileLive(renderClassifications)],
    ["checks", "Checks", renderCheckBreakdown],
    ["tags", "Tags", renderTagBreakdown],
  ].filter(Boolean);
}

function formatRunKind({ kind, parents, shard }) {
  const from = parents.length ? `${kind} of ${parents.join(", ")}` : null;
  return joinParts([from, shard && `shard ${shard.join("/")}`]);
}

/** Describe the run's thresholds and waivers, if it has any. */
function renderPolicy(policy) {
  const terms = [
    policy.min_passes != null && `a case needs ${formatCount(policy.min_passes, "passing repeat")}`,
    policy.min_pass_rate != null &&
      `a target needs a pass rate of ${formatPercent(policy.min_pass_rate)}`,
    policy.allow_skipped && "skipped cases are waived",
    policy.allow_unjudged && "checks that await a judge are waived",
  ].filter(Boolean);
  return terms.length && createElement("p.muted", `In this run, ${terms.join("; ")}.`);
}

const VERDICT_STYLES = { APPROVED: "passed", "NOT READY": "failed", HOLD: "undecided" };

/** A round's trials include those of weak agents, so its verdict replaces the run's own. */
function renderHardening({ round, power, verdict }) {
  const displayedPower = Math.floor(power * 10 + 1e-6) / 10;
  return [
    renderBadge(VERDICT_STYLES[verdict], verdict),
    createElement("span", `hardening round ${round}, power ${displayedPower}`),
  ];
}

function formatRunProgress({ statuses }) {
  const plannedStatuses = statuses.replaceAll("-", "");
  return formatProgress(plannedStatuses.replaceAll("m", "").length, plannedStatuses.length);
}

function renderRunHeading(run) {
  const details = [
    formatDateTime(run.started),
    !run.live &&
      (run.finished ? `took ${formatDuration(run.finished - run.started)}` : "not finished"),
    run.repeats > 1 && formatCount(run.repeats, "repeat"),
    run.judge && `judged by ${run.judge}`,
    `run ${run.id}`,
    formatRunKind(run),
  ];
  const renderTitle = (verdict) =>
    createElement(
      "div.title",
      createElement("div.row", createElement("h1", run.suite), verdict),
      createElement("p.about", joinParts(details)),
    );
  if (run.live) return renderTitle(renderBadge("pending", formatRunProgress(run)));
  const { hardening } = run;
  const verdict = hardening
    ? renderHardening(hardening)
    : [renderBadge(run.style, run.headline), createElement("span", run.summary)];
  return [
    renderTitle(verdict),
    hardening && renderNotice(VERDICT_STYLES[hardening.verdict], hardening.reason),
    run.reasons.length &&
      renderNotice(
        run.style,
        run.reasons.map((reason) => createElement("p", reason)),
      ),
    renderPolicy(run.policy),
    renderPassedThresholds(run),
  ];
}

function renderBaselineSection({ id, summary, matchups }) {
  const description = createElement("p.about", joinParts([summary, `run ${id}`]));
  const heading = createElement("div", createElement("h2", "Against the baseline"), description);
  return [
    heading,
    matchups.length && createElement("div.cards", matchups.map(renderTargetComparison)),
  ];
}

class RunPage {
  constructor(run) {
    this.run = run;
    this.grid = new Grid(run);
    this.overview = createElement("div.stack");
    this.tabs = createElement("nav.tabs", { "aria-label": "Views of this run" });
    this.body = createElement("div.stack");
    this.element = createElement("div.stack", this.overview, this.tabs, this.body);
    this.drawOverview();
  }

  get title() {
    const { run } = this;
    const result = run.live ? formatRunProgress(run) : (run.hardening?.verdict ?? run.summary);
    return `${run.suite}: ${result}`;
  }

  drawOverview() {
    const { run } = this;
    // A pass rate counts missing trials as not passed, so a live run displays none.
    const cards = !run.live && run.targets.map((_, target) => renderTargetCard(run, target));
    setChildren(
      this.overview,
      renderRunHeading(run),
      cards && createElement("div.cards", cards),
      !run.live && renderJudgedChecks(run),
      run.baseline && renderBaselineSection(run.baseline),
    );
  }

  get isLive() {
    return this.run.live;
  }

  async refresh() {
    const run = new Run(await fetchJson("run", { run: this.run.id }));
    if (this === displayed.page) this.setRun(run);
  }

  /** Display a newer state of the run. An open trial is redrawn only if its case has changed. */
  setRun(run) {
    const [previousRun, values] = [this.run, getRoute()];
    if (run.statuses === previousRun.statuses && run.live === previousRun.live) return;
    this.run = run;
    this.grid.setRun(run);
    this.drawOverview();
    if (this.tab) this.tab = null; // Only the grid, whose tab name is empty, redraws itself.
    this.drawTabs(values);
    const item = run.getCaseByKey(values.case);
    const hasChanged = (index) =>
      run.statuses[index] !== previousRun.statuses[index] ||
      (run.statuses[index] === "m" && !run.live);
    if (item && run.getTrialIndexes(item).some(hasChanged)) this.openTrial(values);
  }

  update(values) {
    this.drawTabs(values);
    if (values.case) this.openTrial(values);
    else this.closeTrial();
  }

  drawTabs(values) {
    const tabs = listTabs(this.run);
    const [tab, , renderTab] = tabs.find(([name]) => name === values.tab) ?? tabs[0];
    const link = ([name, label]) => {
      const href = extendLink({ ...NO_TRIAL, tab: name });
      return createElement("a", { href, "aria-current": name === tab && "page" }, label);
    };
    preserveFocus(this.tabs, () => setChildren(this.tabs, tabs.map(link)));
    this.grid.update(values);
    if (tab !== this.tab) setChildren(this.body, renderTab?.(this.run) ?? this.grid.element);
    this.tab = tab;
  }

  get target() {
    return getRoute().target ?? this.run.targets[0];
  }

  openTrial({ case: key, beside }) {
    const { run, target } = this;
    const item = run.getCaseByKey(key);
    const side = (title, repeatKey) => {
      return { run, item, title, repeatKey, target: run.targets.indexOf(title) };
    };
    const sides = [side(target, "repeat"), beside && side(beside, "beside-repeat")].filter(Boolean);
    const step = (by) => this.grid.findAdjacentCase(getRoute().case, this.target, by);
    drawer.show({ sides, step, controls: item && this.renderTargetControls(item, beside) });
    this.opened = item && [item, sides[0].target];
  }

  closeTrial() {
    drawer.hide();
    if (this.opened) this.grid.focusCell(...this.opened);
    this.opened = null;
  }

  renderTargetControls(item, beside) {
    const { run } = this;
    if (run.targets.length < 2) return null;
    const choice = (name, target) => {
      const status = run.getCell(item, target)?.status;
      const label = createElement(status ? `span.signed.${status}` : "span.muted", name);
      const pressed = String(name === this.target);
      return renderButton(label, () => this.showTarget(name), { "aria-pressed": pressed });
    };
    const others = run.targets.filter((name) => name !== this.target);
    const options = [["", "Alone"], ...others.map((name) => [name, `Beside ${name}`])];
    const pick = (name) => updateRoute({ beside: name, "beside-repeat": null });
    return [
      run.targets.map(choice),
      renderSelect("Target to show beside it", options, beside, pick),
    ];
  }

  showTarget(name) {
    const swapped = getRoute().beside === name && { beside: this.target, "beside-repeat": null };
    updateRoute({ target: name, repeat: null, ...swapped });
  }

  stepTarget(by) {
    const name = this.run.targets[this.run.targets.indexOf(this.target) + by];
    if (name) this.showTarget(name);
  }

  toggleBeside() {
    const other = this.run.targets.find((name) => name !== this.target);
    updateRoute({ beside: getRoute().beside ? null : other, "beside-repeat": null });
  }

  openNextProblem() {
    updateRoute(
      this.grid.findAdjacentCase(
        getRoute().case,
        this.target,
        1,
        (cell) => cell.status !== "passed",
      ),
    );
  }
}
