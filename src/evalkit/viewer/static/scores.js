// Scores: their columns in the grid, their histograms, and their changes between runs.

const BIN_COUNT = 10;
const MAX_SCORE_COLUMNS = 6;
const SCORE_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

function formatScore(value) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e12 || (magnitude > 0 && magnitude < 1e-4)) return value.toExponential(2);
  return magnitude >= 1000 ? formatInteger(Math.round(value)) : SCORE_FORMAT.format(value);
}

const formatScoreInterval = ({ low, high }) => `${formatScore(low)} to ${formatScore(high)}`;

const formatMeasureTitle = (run, name, target) =>
  run.targets.length > 1 ? `${name} on ${run.targets[target]}` : name;

/** Return a column for each score on each target. `id` is its value in the route's `sort`. */
function listScoreColumns(run) {
  return run.scores.flatMap((score, index) =>
    run.targets.map((_, target) => {
      const title = formatMeasureTitle(run, score.name, target);
      return { id: `score.${index}.${target}`, title, score, target };
    }),
  );
}

/** Return the column that `sort` names, if any. A leading minus sign means descending. */
function findSortColumn(run, sort = "") {
  return listScoreColumns(run).find(({ id }) => sort === id || sort === `-${id}`);
}

/** Return the first columns, and the one that the grid is sorted by. */
function listDisplayedScoreColumns(run, sort) {
  const sorted = findSortColumn(run, sort);
  return listScoreColumns(run).filter(({ id }, n) => n < MAX_SCORE_COLUMNS || id === sorted?.id);
}

/** Return the mean of a case's repeats, or null if none has a value, and the number of values. */
function computeCaseScore(run, item, { score, target }) {
  const first = (item.index * run.targets.length + target) * run.repeats;
  const values = score.values.slice(first, first + run.repeats).filter((value) => value != null);
  const mean = values.reduce((sum, value) => sum + value / values.length, 0);
  return { mean: values.length ? mean : null, count: values.length };
}

/** Return the sort key for `sort`, if it names a score. Cases without a value are last. */
function getScoreSortKey(run, sort) {
  const column = findSortColumn(run, sort);
  if (!column) return undefined;
  return (_, { item }) => {
    const { mean } = computeCaseScore(run, item, column);
    return mean == null ? Number.MAX_VALUE : sort === column.id ? mean : -mean;
  };
}

function renderScoreHeader({ id, title }, sort) {
  const arrow = { [id]: " \u2191", [`-${id}`]: " \u2193" }[sort];
  const href = extendLink({ sort: sort === id ? `-${id}` : id, page: null });
  return createElement("a", { href, title: "Sort by this score" }, title, arrow);
}

function renderScoreCell(run, item, column) {
  const { mean, count } = computeCaseScore(run, item, column);
  if (mean == null) return createElement("td.score-value.muted", "no value");
  const coverage = count < run.repeats && createElement("p.about", `${count} of ${run.repeats}`);
  return createElement("td.score-value", formatScore(mean), coverage);
}

/** Divide the score's range into equal bins, which all targets share. The last is closed. */
function computeBins(run, score, target) {
  const summaries = score.targets.filter((summary) => summary?.mean);
  const minimum = Math.min(...summaries.map((summary) => summary.minimum));
  const maximum = Math.max(...summaries.map((summary) => summary.maximum));
  const count = maximum > minimum ? BIN_COUNT : 1;
  // Rounded, so that a value such as 0.3 is in the bin that starts at 0.3.
  const getEdge = (n) =>
    Number((minimum * (1 - n / count) + maximum * (n / count)).toPrecision(14));
  const bins = Array.from({ length: count }, (_, n) => {
    return { low: getEdge(n), high: getEdge(n + 1), trialIndexes: [] };
  });
  for (const [trialIndex, value] of score.values.entries()) {
    if (value == null || run.getTargetIndex(trialIndex) !== target) continue;
    (bins.findLast((bin) => bin.low <= value) ?? bins[0]).trialIndexes.push(trialIndex);
  }
  return bins;
}

function selectBinTrials(run, index, target, binIndex) {
  const score = run.scores[index];
  const bin = score?.targets[target]?.mean && computeBins(run, score, target)[binIndex];
  if (!bin) return null;
  const label = `${formatMeasureTitle(run, score.name, target)}: ${formatScoreInterval(bin)}`;
  return { label, trialIndexes: new Set(bin.trialIndexes) };
}

function renderHistogram(run, index, target) {
  const bins = computeBins(run, run.scores[index], target);
  const largest = Math.max(...bins.map((bin) => bin.trialIndexes.length));
  const renderBin = (bin, n) => {
    const count = bin.trialIndexes.length;
    if (!count) return createElement("span");
    const title = `${formatScoreInterval(bin)}: ${formatCount(count, "trial")}`;
    const href = buildFilterLink({ trials: `bin.${index}.${target}.${n}` });
    const bar = createElement("span.bin", { style: { height: `${(count / largest) * 90}px` } });
    return createElement("a", { href, title, "aria-label": title }, formatInteger(count), bar);
  };
  const axis = [bins[0].low, bins.at(-1).high].map((x) => createElement("span", formatScore(x)));
  return createElement(
    "div",
    createElement("div.histogram", bins.map(renderBin)),
    createElement("div.row.spread.about", axis),
  );
}

function renderScoreSummary(run, index, target) {
  const summary = run.scores[index].targets[target];
  if (!summary) return null;
  const { name, mean, count, missing_count: missingCount } = summary;
  const headline = mean
    ? [
        createElement("span.big", formatScore(mean.value)),
        createElement("span.muted", `95% interval ${formatScoreInterval(mean)}`),
      ]
    : createElement("span.big.muted", "Not measured");
  return createElement(
    "section.card.padded.stack.score",
    createElement("h2", formatMeasureTitle(run, name, target)),
    createElement("div.row", headline),
    mean && renderHistogram(run, index, target),
    renderDefinitionList([
      ["Values", formatInteger(count)],
      ["Missing", formatInteger(missingCount)],
      mean && ["Median", formatScore(summary.median)],
      ["Better", summary.higher_is_better ? "higher" : "lower"],
    ]),
  );
}

function renderScores(run) {
  const cards = run.scores.map((_, index) =>
    run.targets.map((_, target) => renderScoreSummary(run, index, target)),
  );
  return createElement("div.cards", cards);
}

/** Return the [name, text] pairs of a target's means, for its card. */
function listMeasureEntries(run, target) {
  const buildEntry = (name, value, missingCount) => [
    missingCount ? `${name}, ${formatInteger(missingCount)} missing` : name,
    value == null ? "no value" : formatScore(value),
  ];
  const getSummaries = (measures) =>
    measures.map(({ name, targets }) => [name, targets[target]]).filter(([, summary]) => summary);
  return [
    ...getSummaries(run.scores).map(([name, s]) =>
      buildEntry(name, s.mean?.value, s.missing_count),
    ),
    ...getSummaries(run.classifications).map(([name, s]) =>
      buildEntry(`${name} macro F1`, s.macro_f1, s.missing_count),
    ),
  ];
}

/** The run's reasons list the thresholds that did not pass. */
function renderPassedThresholds({ thresholds }) {
  return thresholds
    .filter(([outcome]) => outcome === "passed")
    .map(([, detail]) => createElement("p.muted", `Threshold: ${detail}.`));
}

/** Format a paired difference with its interval. `format` receives magnitudes. */
function formatMeanChange({ difference: { value, low, high } }, format) {
  const formatSigned = (number) => `${number < 0 ? "\u2212" : "+"}${format(Math.abs(number))}`;
  return `${formatSigned(value)} (${formatSigned(low)} to ${formatSigned(high)})`;
}

function renderScoreChanges(scores) {
  const renderRow = (score) => {
    const { change, old_missing_count: oldMissing, new_missing_count: newMissing } = score;
    const style = score.worsened ? ".signed.failed" : score.improved ? ".signed.passed" : "";
    const cells = [
      change && `${formatScore(change.old_mean)} \u2192 ${formatScore(change.new_mean)}`,
      change && formatMeanChange(change, formatScore),
      `${formatInteger(oldMissing)} \u2192 ${formatInteger(newMissing)}`,
      createElement(`span${style}`, score.conclusion),
    ];
    const name = createElement("th", { scope: "row" }, score.name);
    return createElement(
      "tr",
      name,
      cells.map((cell) => createElement("td", cell)),
    );
  };
  const titles = ["Score", "Mean", "Change (95% interval)", "Missing", "Result"];
  return scores.length && renderTable(titles, scores.map(renderRow));
}
