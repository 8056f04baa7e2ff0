// A run's statistics: a card for each target, and breakdowns by check and by tag.

const MAX_BREAKDOWN_ROWS = 200;
const MAX_JUDGED_ROWS = 6;
const MIN_LABEL_COUNT = 30;

/** A total over only some of the trials is a lower bound, and says so. */
function buildUsageEntries(usage, tokensName, costName) {
  const tokens =
    usage.input_tokens != null && formatInteger(usage.input_tokens + usage.output_tokens);
  const buildEntry = (name, text, reported) => {
    const coverage = `${formatInteger(reported)} of ${formatCount(usage.trials, "trial")}`;
    return (
      text &&
      (reported === usage.trials ? [name, text] : [`${name}, ${coverage}`, `\u2265 ${text}`])
    );
  };
  return [
    buildEntry(tokensName, tokens, usage.trials_with_tokens),
    buildEntry(costName, formatDollars(usage.cost), usage.trials_with_cost),
  ];
}

function renderTargetCard(run, target) {
  const { counts, rate, repeated, latency, agent, judge } = run.statistics[target];
  const score = rate
    ? [
        createElement("span.big", formatPercent(rate.value)),
        createElement("span.muted", `95% interval ${formatInterval(rate)}`),
      ]
    : createElement("span.big.muted", "Not measured");
  const statistics = renderDefinitionList([
    repeated && [`pass^${repeated.k}`, formatPercent(repeated.all)],
    repeated && [`pass@${repeated.k}`, formatPercent(repeated.any)],
    ...listMeasureEntries(run, target),
    ["Median time", formatDuration(latency?.median)],
    ["95th percentile", formatDuration(latency?.p95)],
    ...buildUsageEntries(agent, "Tokens", "Cost"),
    ...buildUsageEntries(judge, "Judge's tokens", "Judge's cost"),
  ]);
  const parts = [
    createElement("div.row", score),
    renderStatusBar(counts),
    renderStatusLegend(counts),
  ];
  return createElement(
    "section.card.padded.stack.score",
    createElement("h2", run.targets[target]),
    parts,
    statistics.firstChild && statistics,
  );
}

const buildLabelLink = (run, check) => buildLink({ view: "label", run: run.id, check });

function renderCorrectedRate(rate) {
  if (!rate) return createElement("td.muted", "not judged");
  const { corrected_rate: estimate, label_count: labelCount, judged_count: judgedCount } = rate;
  const details = [
    estimate
      ? formatCount(labelCount, "label")
      : `${labelCount} of ${formatCount(Math.min(MIN_LABEL_COUNT, judgedCount), "label")}`,
    `the judge passed ${formatInteger(rate.passed_count)} of ${formatInteger(judgedCount)}`,
  ];
  return createElement(
    "td",
    estimate
      ? [createElement("strong", formatPercent(estimate.value)), ` (${formatInterval(estimate)})`]
      : createElement("span.signed.undecided", "uncalibrated"),
    createElement("p.about", joinParts(details)),
  );
}

/** Each judged check's corrected rate on each target, the checks with most labels first. */
function renderJudgedChecks(run) {
  const rates = (run.judgedChecks ?? []).toSorted((a, b) => b.label_count - a.label_count);
  if (!rates.length && !run.canLabel) return null;
  const groups = [...Map.groupBy(rates, (rate) => rate.check)];
  const renderRow = ([check, checkRates]) =>
    createElement(
      "tr",
      createElement("th", { scope: "row" }, check),
      run.targets.map((name) => renderCorrectedRate(checkRates.find((r) => r.target === name))),
    );
  const body = createElement("div.stack.breakdown");
  const draw = (rowCount) =>
    setChildren(
      body,
      renderTable(["Check", ...run.targets], groups.slice(0, rowCount).map(renderRow)),
      rowCount < groups.length &&
        createElement("div", renderButton("Show more", () => draw(rowCount * 10))),
    );
  const description = rates.length
    ? "The pass rate that people's labels imply, with its 95% interval"
    : "This run had no judge. Labels can measure one later.";
  return createElement(
    "section.stack.changes.judged",
    createElement(
      "div.row.spread",
      createElement(
        "div",
        createElement("h2", "Judged checks"),
        createElement("p.about", description),
      ),
      run.canLabel && createElement("a.button", { href: buildLabelLink(run) }, "Label a sample"),
    ),
    rates.length && draw(MAX_JUDGED_ROWS),
  );
}

/** `getEntries` returns a target's [name, { counts, rate }] pairs. `link` renders a row's heading. */
function renderBreakdown(run, title, getEntries, link) {
  const columns = run.statistics.map((statistics) => new Map(getEntries(statistics)));
  const countFailures = (name) =>
    columns.reduce((n, c) => n + (c.get(name)?.counts.failed ?? 0), 0);
  const names = [...new Set(columns.flatMap((column) => [...column.keys()]))];
  names.sort((a, b) => countFailures(b) - countFailures(a));
  const cell = (tally) => {
    if (!tally) return createElement("td.muted", "not graded");
    const rate =
      tally.rate &&
      !(run.live && tally.counts.missing) &&
      createElement(
        "p.about",
        `${formatPercent(tally.rate.value)} (${formatInterval(tally.rate)})`,
      );
    return createElement(
      "td",
      renderStatusBar(tally.counts),
      renderStatusLegend(tally.counts, run.live),
      rate,
    );
  };
  const rows = names.slice(0, MAX_BREAKDOWN_ROWS).map((name) => {
    const tallies = columns.map((column) => column.get(name));
    return createElement(
      "tr",
      createElement("th", { scope: "row" }, link(name)),
      tallies.map(cell),
    );
  });
  if (!rows.length) return createElement("p.empty", `This run has no ${title.toLowerCase()}s.`);
  const isTruncated = names.length > rows.length;
  const rest =
    isTruncated &&
    createElement(
      "p.muted",
      `The ${rows.length} that failed most, of ${formatInteger(names.length)}.`,
    );
  return [createElement("div.breakdown", renderTable([title, ...run.targets], rows)), rest];
}

function renderFilterLink(text, filter) {
  return createElement("a", { href: buildFilterLink(filter) }, text);
}

function renderCheckBreakdown(run) {
  const entry = ([name, advisory, passed, failed, undecided]) => [
    advisory ? `${name} (advisory)` : name,
    { counts: { passed, failed, undecided } },
  ];
  const causes = new Set(run.causes.flat());
  const link = (name) => (causes.has(name) ? renderFilterLink(name, { check: name }) : name);
  return renderBreakdown(run, "Check", (statistics) => statistics.checks.map(entry), link);
}

function renderTagBreakdown(run) {
  const entries = (statistics) => statistics.tags.map((tag) => [tag.name, tag]);
  return renderBreakdown(run, "Tag", entries, (name) => renderFilterLink(name, { tag: name }));
}
