// The list of runs.

/** The last complete run of the same selection, or else the last of the same suite. */
function findPreviousRun(runs, run) {
  const earlier = runs.slice(runs.indexOf(run) + 1).filter((each) => !each.live);
  return earlier.find((each) =>
    run.previous ? each.id === run.previous : each.suite === run.suite,
  );
}

function renderRunRow(runs, run) {
  const notes = [
    run.kind !== "run" && run.kind,
    run.shard && `shard ${run.shard.join("/")}`,
    run.stopped ? "stopped early" : !run.finished && !run.live && "not finished",
  ];
  const link = createElement("a", { href: buildLink({ run: run.id }) }, run.id);
  const old = !run.live && findPreviousRun(runs, run);
  const href = old && buildLink({ view: "compare", old: old.id, new: run.id });
  return createElement(
    "tr",
    createElement(
      "td",
      createElement("div.row", link, renderTags(notes)),
      createElement("p.about", formatDateTime(run.started)),
    ),
    createElement("td", run.targets.join(", ")),
    run.hardening
      ? createElement("td.result", createElement("div.row", renderHardening(run.hardening)))
      : createElement(
          "td.result",
          renderStatusBar(run.counts),
          run.live ? formatResult(run) : renderStatusLegend(run.counts),
        ),
    createElement("td", href && createElement("a", { href }, "Compare with previous")),
  );
}

function buildRunsPage(runs) {
  const element = createElement("div.stack.runs");
  let [trend, trendKey] = [null, null];
  const update = (values) => {
    const suites = [...new Set(runs.map((run) => run.suite))];
    const suite = suites.includes(values.suite) ? values.suite : suites[0];
    const suiteRuns = runs.filter((run) => run.suite === suite);
    const options = suites.map((name) => [name, name]);
    const choice =
      suites.length > 1 &&
      renderSelect("Suite", options, suite, (name) => updateRoute({ suite: name }));
    const trendRuns = selectTrendRuns(suiteRuns);
    const isTrendStale = trendKey !== JSON.stringify(trendRuns);
    if (isTrendStale) [trend, trendKey] = [createElement("div.cards"), JSON.stringify(trendRuns)];
    preserveFocus(element, () =>
      setChildren(
        element,
        createElement(
          "div.row.spread",
          createElement("h1", suite ? `Runs of ${suite}` : "No runs are stored"),
          choice,
        ),
        trend,
        renderTable(
          ["Run", "Targets", "Trials", "Change"],
          suiteRuns.map((run) => renderRunRow(suiteRuns, run)),
        ),
      ),
    );
    if (isTrendStale)
      drawTrend(trend, trendRuns).catch((error) =>
        setChildren(trend, renderNotice("errored", error.message)),
      );
  };
  const refresh = async () => {
    const currentRuns = await fetchJson("runs");
    if (JSON.stringify(currentRuns) === JSON.stringify(runs)) return;
    runs = currentRuns;
    update(getRoute());
  };
  return { title: "Runs", element, update, refresh, isLive: true };
}
