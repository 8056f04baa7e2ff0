// Two runs, or two targets of one run, compared.

const CHANGE_KINDS = [
  ["regressions", "Regressions"],
  ["excluded", "Set apart"],
  ["fixes", "Fixes"],
  ["added", "Added"],
  ["removed", "Removed"],
];

/** The style is `passed` only if no case regressed and a drop was detectable. */
function getComparisonVerdict({ exitCode, regressions, matchups }) {
  if (exitCode) return exitCode === 1 ? ["failed", "worse"] : ["undecided", "not fully compared"];
  if (matchups.some((matchup) => matchup.too_few)) return ["undecided", "too few cases to tell"];
  const worseScores = matchups.flatMap((matchup) => matchup.scores).filter((score) => score.worse);
  if (worseScores.some((score) => score.too_few)) return ["undecided", "too few cases to tell"];
  const isAnyWorse = regressions.length || worseScores.length;
  return isAnyWorse ? ["ran", "no drop beyond noise"] : ["passed", "no case is worse"];
}

function formatPoints(difference) {
  const size = Number(Math.abs(difference * 100).toFixed(1));
  return `${size ? (difference > 0 ? "+" : "\u2212") : ""}${size}`;
}

function renderTargetComparison(matchup) {
  const { old_target: from, new_target: to, difference } = matchup;
  const formatChange = (name, format) => {
    const [before, after] = [matchup.old_costs[name], matchup.new_costs[name]];
    const text = (value) => (value == null ? "unknown" : format(value));
    return (before ?? after) != null && `${text(before)} \u2192 ${text(after)}`;
  };
  const buildPairedEntry = (name, label, format, resolution = 0) => {
    const change = matchup.usage_changes[name];
    const title = `Mean change in ${label} (95% interval)`;
    return Math.abs(change?.difference.value) > resolution && [title, formatMeanChange(change, format)];
  };
  const range = `95% interval ${formatPoints(difference.low)} to ${formatPoints(difference.high)}`;
  const p = difference.p_value < 0.001 ? "p < 0.001" : `p = ${difference.p_value.toFixed(3)}`;
  return createElement(
    "section.card.padded.stack.score",
    createElement("h2", from === to ? to : `${from} \u2192 ${to}`),
    createElement(
      "span.big",
      `${formatPercent(matchup.old_rate)} \u2192 ${formatPercent(matchup.new_rate)}`,
    ),
    createElement("p.muted", joinParts([`${formatPoints(difference.value)} points`, range, p])),
    createElement(matchup.dropped ? "p.signed.failed" : "p", matchup.conclusion),
    renderDefinitionList([
      ["Cases", formatInteger(matchup.cases)],
      ["Median time", formatChange("seconds", formatDuration)],
      ["Tokens a trial", formatChange("tokens", (tokens) => formatInteger(Math.round(tokens)))],
      ["Cost a trial", formatChange("cost", formatDollars)],
      buildPairedEntry("seconds", "time", (time) => `${formatScore(time)} s`, 0.001),
      buildPairedEntry("tokens", "tokens", formatScore),
      buildPairedEntry("cost", "cost", formatDollars),
      ...matchup.target_changes.map(([name, old, now]) => [name, `${old} \u2192 ${now}`]),
    ]),
    renderScoreChanges(matchup.scores),
  );
}

/** `runs` are the old run and the new. A row names the case, and its target in each. */
function getComparisonSides(runs, row) {
  return ["old", "new"].map((name) => {
    const run = runs[name];
    const title = `${name === "old" ? "Old" : "New"}: ${row[name] ?? "none"}`;
    const repeatKey = name === "old" ? "beside-repeat" : "repeat";
    const item = row[name] ? run.getCaseByKey(row.key) : undefined;
    return { run, item, target: run.targets.indexOf(row[name]), title, repeatKey };
  });
}

const getRowRoute = (row) => ({ ...NO_TRIAL, case: row.key, target: row.new ?? row.old });

function renderChangeRow(runs, row) {
  const sides = getComparisonSides(runs, row);
  const cell = ({ run, item, target }) =>
    item
      ? renderGridCell(run, item, target, getRowRoute(row))
      : createElement("td.muted", "absent");
  const { item } = sides.findLast((side) => side.item);
  const description = createElement("td.muted", joinParts([row.new ?? row.old, row.note]));
  return createElement("tr", renderCaseCell(item), sides.map(cell), description);
}

function renderChangeSection(runs, title, rows) {
  const body = createElement("div.grid");
  const footer = createElement("div");
  const draw = (size) => {
    const displayed = rows.slice(0, size).map((row) => renderChangeRow(runs, row));
    setChildren(body, renderTable(["Case", "Old", "New", "Target"], displayed));
    setChildren(footer, size < rows.length && renderButton("Show more", () => draw(size * 3)));
  };
  draw(PAGE_SIZE);
  const heading = createElement(
    "h2",
    title,
    " ",
    createElement("span.muted", formatInteger(rows.length)),
  );
  return createElement("section.stack.changes", heading, body, footer.firstChild && footer);
}

function renderRunPicker(storedRuns, runs, values) {
  const options = storedRuns.map((run) => [
    run.id,
    joinParts([run.id, run.suite, run.targets.join(", "), formatResult(run)]),
  ]);
  const side = (name, label) => {
    const key = `${name}-target`;
    const set = (changes) => location.assign(extendLink({ ...NO_TRIAL, ...changes }));
    const pickRun = (id) => set({ [name]: id, [key]: null });
    const pickTarget = (target) => set({ [key]: target });
    const targets = [["", "Any target"], ...runs[name].targets.map((target) => [target, target])];
    return createElement(
      "div.row",
      createElement("strong", label),
      renderSelect(`${label} run`, options, runs[name].id, pickRun),
      targets.length > 2 && renderSelect(`${label} target`, targets, values[key], pickTarget),
    );
  };
  return createElement("div.row.picker", side("old", "Old"), side("new", "New"));
}

async function buildComparePage(values) {
  const storedRuns = await fetchJson("runs");
  const newest =
    storedRuns.find((run) => run.id === values.new) ??
    storedRuns.find((run) => !run.live) ??
    storedRuns[0];
  if (!newest) throw new Error("No runs are stored.");
  if (!values.old || !values.new) {
    // Put both run ids in the URL, so that the link stays valid after the next run.
    const old = values.old || (findPreviousRun(storedRuns, newest) ?? newest).id;
    updateRoute({ old, new: values.new || newest.id });
    return { title: "Compare" };
  }
  const load = async (run) => new Run(await fetchJson("run", { run }));
  const runs = { old: await load(values.old), new: await load(values.new) };
  const picker = renderRunPicker(storedRuns, runs, values);
  const page = (verdict, ...body) => {
    const title = createElement(
      "div.title",
      createElement("div.row", createElement("h1", "Compare"), verdict),
    );
    return { title: "Compare", element: createElement("div.stack", title, picker, body) };
  };
  const liveRun = [runs.new, runs.old].find((run) => run.live);
  if (liveRun) {
    const message = `Run ${liveRun.id} is in progress. The comparison appears when it ends.`;
    const waitingPage = page(null, renderNotice("pending", message));
    const refresh = async () => {
      const isLive = (await fetchJson("runs")).some((run) => run.id === liveRun.id && run.live);
      if (!isLive && waitingPage === displayed.page) await reloadPage();
    };
    return Object.assign(waitingPage, { refresh, isLive: true });
  }
  let result;
  try {
    result = await fetchJson("compare", { ...values, old: runs.old.id, new: runs.new.id });
  } catch (error) {
    return page(null, renderNotice("undecided", error.message));
  }
  const [style, headline] = getComparisonVerdict(result);
  const kinds = CHANGE_KINDS.filter(([kind]) => result[kind].length);
  const rows = kinds.flatMap(([kind]) => result[kind]);
  const getRowIndex = () => {
    const { case: key, target } = getRoute();
    return rows.findIndex((row) => row.key === key && (row.new ?? row.old) === target);
  };
  const step = (by) => rows[getRowIndex() + by] && getRowRoute(rows[getRowIndex() + by]);
  const update = () => {
    const row = rows[getRowIndex()];
    return row ? drawer.show({ sides: getComparisonSides(runs, row), step }) : drawer.hide();
  };
  const body = [
    result.reasons.length &&
      renderNotice(
        style,
        result.reasons.map((reason) => createElement("p", reason)),
      ),
    createElement("div.cards", result.matchups.map(renderTargetComparison)),
    kinds.map(([kind, title]) => renderChangeSection(runs, title, result[kind])),
  ];
  return {
    ...page([renderBadge(style, headline), createElement("span", result.summary)], body),
    update,
  };
}
