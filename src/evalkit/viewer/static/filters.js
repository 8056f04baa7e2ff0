// Which cases the grid shows, and in what order.

const NO_FILTERS = Object.fromEntries(
  ["q", "deep", "show", "tag", "check", "trials", "page"].map((name) => [name, null]),
);

const buildFilterLink = (filter) => extendLink({ ...NO_FILTERS, tab: null, ...filter });

/** Return `{ label, trialIndexes }` of the histogram bin or matrix cell that `trials` names. */
function selectTrials(run, trials = "") {
  const [kind, ...indexes] = trials.split(".");
  if (kind === "bin") return selectBinTrials(run, ...indexes.map(Number));
  return kind === "cell" ? selectCellTrials(run, ...indexes.map(Number)) : null;
}

const isUnsuccessful = (status) => ["failed", "errored", "undecided"].includes(status);
const hasStatus = (status) => (cells) => cells.some((cell) => cell.statuses.includes(status));

/** Predicates on the cells of one case. */
const CASE_FILTERS = {
  ...Object.fromEntries(STATUSES_BY_SEVERITY.map((status) => [status, hasStatus(status)])),
  passed: (cells) => cells.every((cell) => cell.status === "passed"),
  flaky: (cells) => cells.some((cell) => cell.passes && cell.statuses.some(isUnsuccessful)),
  differing: (cells) => cells.some((c) => c.status !== cells[0].status),
  worse: (cells) => cells.some((cell) => cell.change === "worse"),
  better: (cells) => cells.some((cell) => cell.change === "better"),
};
const FILTER_LABELS = { differing: "targets differ" };

/** Sort keys of a row, in ascending order. */
const SORT_KEYS = {
  worst: (run, row) =>
    Math.min(...row.cells.map((cell) => STATUSES_BY_SEVERITY.indexOf(cell.status))),
  suite: () => 0,
  slowest: (run, row) => -findMaximum(run.seconds, run.getTrialIndexes(row.item)),
  costliest: (run, row) => -findMaximum(run.costs, run.getTrialIndexes(row.item)),
};

function findMaximum(values, trialIndexes) {
  return trialIndexes.reduce(
    (maximum, trialIndex) => Math.max(maximum, values?.[trialIndex] ?? 0),
    0,
  );
}

/** Build a row for each case that the run planned. */
function buildRows(run) {
  const rows = run.cases.map((item) => ({ item, cells: run.getCells(item).filter(Boolean) }));
  return rows.filter((row) => row.cells.length);
}

const splitWords = (query) => query.toLowerCase().split(/\s+/).filter(Boolean);

function buildSearchText(run, item) {
  const { name, scenario, summary, expected, tags } = item.description;
  const causes = run.getTrialIndexes(item).flatMap((trialIndex) => run.getCauses(trialIndex));
  return [item.key, name, scenario, summary, expected, ...tags, ...causes].join("\n").toLowerCase();
}

/** `matches` are the indexes of the trials whose transcripts contain the query.
    `selection` is the result of `selectTrials`. The grid applies the `show` filter itself. */
function selectRows(run, rows, { q, deep, tag, check, sort }, matches, selection) {
  const words = splitWords(q ?? "");
  const selectedRows = rows.filter((row) => {
    const { item } = row;
    if (selection && !run.getTrialIndexes(item).some((n) => selection.trialIndexes.has(n)))
      return false;
    if (tag && !item.description.tags.includes(tag)) return false;
    if (check && !run.getTrialIndexes(item).some((p) => run.getCauses(p).includes(check)))
      return false;
    if (!words.length) return true;
    if (deep) return run.getTrialIndexes(item).some((trialIndex) => matches.has(trialIndex));
    row.text ??= buildSearchText(run, item);
    return words.every((word) => row.text.includes(word));
  });
  const rank = Object.hasOwn(SORT_KEYS, sort)
    ? SORT_KEYS[sort]
    : (getScoreSortKey(run, sort) ?? SORT_KEYS.worst);
  for (const row of selectedRows) row.rank = rank(run, row);
  return selectedRows.sort((a, b) => a.rank - b.rank);
}
