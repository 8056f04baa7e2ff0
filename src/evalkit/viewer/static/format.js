// Numbers, times and statuses, as they are shown.

const STATUSES_BY_SEVERITY = ["failed", "errored", "undecided", "missing", "skipped", "passed"];
const INTEGER_FORMAT = new Intl.NumberFormat("en");
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "short",
});

const formatInteger = (number) => INTEGER_FORMAT.format(number);
const formatCount = (number, noun) => `${formatInteger(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatDateTime = (unixTime) => DATE_TIME_FORMAT.format(unixTime * 1000);
const joinParts = (parts) => parts.filter(Boolean).join(" \u00b7 ");

function formatStatus(status, isLive = false) {
  if (status !== "missing") return status;
  return isLive ? "waiting" : "never reached";
}

const formatProgress = (doneCount, totalCount) =>
  `Running, ${formatInteger(doneCount)} of ${formatInteger(totalCount)}`;

/** Rounding never turns a failure into 100%, or a pass into 0%. */
function formatPercent(rate) {
  if (rate > 0.999 && rate < 1) return ">99.9%";
  if (rate < 0.001 && rate > 0) return "<0.1%";
  return `${Number((rate * 100).toFixed(1))}%`;
}

function formatInterval(rate) {
  return `${formatPercent(rate.low)} to ${formatPercent(rate.high)}`;
}

function formatDuration(seconds) {
  if (seconds == null) return null;
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120
    ? `${seconds.toFixed(1)} s`
    : `${formatInteger(Math.round(seconds / 60))} min`;
}

function formatDollars(cost) {
  if (cost == null) return null;
  const digits = cost > 0 && cost < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return cost.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

function renderBadge(status, text = formatStatus(status)) {
  return createElement(`span.badge.${status}`, text);
}

const renderTags = (notes) => notes.map((note) => note && createElement("span.tag", note));

/** The statuses that occur in `counts`, as [status, number], the passes first. */
function listNonzeroCounts(counts) {
  const order = ["passed", ...STATUSES_BY_SEVERITY.slice(0, -1)];
  return order.filter((status) => counts[status]).map((status) => [status, counts[status]]);
}

/** Describe a run's trial `counts` in one phrase. */
function formatResult({ counts, live }) {
  const totalCount = Object.values(counts).reduce((sum, count) => sum + count);
  if (live) return formatProgress(totalCount - counts.missing, totalCount);
  return `${formatInteger(counts.passed)} of ${formatInteger(totalCount)} passed`;
}

/** Render `counts` as a bar. It is aria-hidden, since a legend always accompanies it. */
function renderStatusBar(counts) {
  const part = ([status, number]) =>
    createElement(`span.${status}`, { style: { flexGrow: number } });
  return createElement("div.bar", { "aria-hidden": "true" }, listNonzeroCounts(counts).map(part));
}

function renderStatusLegend(counts, isLive = false) {
  const item = ([status, n]) =>
    createElement(`span.signed.${status}`, `${formatInteger(n)} ${formatStatus(status, isLive)}`);
  return createElement("div.legend", listNonzeroCounts(counts).map(item));
}
