// What a trial's environment observed: state changes, faults and misreported calls.

function renderDiffLine(line) {
  const kind = { "+": ".added", "-": ".deleted", " ": "" }[line[0]] ?? ".muted";
  return createElement(`span.diff-line${kind}`, line.slice(0, COLLAPSED_LENGTH));
}

function renderStateChange({ path, kind, tool, before, after, diff }) {
  const renderValue = (label, style, text) =>
    text && [
      createElement("dt", label),
      createElement("dd", renderCollapsibleText(`pre.${style}`, text)),
    ];
  return createElement(
    "li.call",
    createElement(
      "div.row",
      createElement("code", path ?? "(root)"),
      renderTags([kind, tool && `by ${tool}`]),
    ),
    diff
      ? createElement("pre", diff.map(renderDiffLine))
      : createElement(
          "dl",
          renderValue("before", "deleted", before),
          renderValue("after", "added", after),
        ),
  );
}

function renderFault({ description, calls }) {
  return createElement(
    "li.call",
    createElement(
      "div.row",
      calls ? renderBadge("errored", "fault fired") : renderBadge("undecided", "fault never fired"),
      createElement("code", description),
    ),
    calls && renderCollapsibleText("pre", calls.join("\n")),
  );
}

function renderMisreport({ at, text }) {
  return createElement(
    "li.call",
    createElement(
      "div.row",
      renderBadge("failed", "misreported"),
      listCitations({ cites: [at] }).map(renderCitationButton),
    ),
    renderCollapsibleText("p.prose", text),
  );
}

function renderEnvironment({ name, changes = [], changeCount, gap, faults, misreports }) {
  const summary =
    changeCount == null
      ? "state not captured"
      : changeCount
        ? formatCount(changeCount, "change")
        : "state unchanged";
  const omittedCount = changeCount - changes.length;
  return createElement(
    "section.environment",
    createElement("h4", "Environment ", createElement("span.about", joinParts([name, summary]))),
    createElement(
      "ul",
      misreports?.map(renderMisreport),
      faults?.map(renderFault),
      changes.map(renderStateChange),
    ),
    omittedCount > 0 &&
      createElement("p.muted", `The JSON report has ${formatCount(omittedCount, "more change")}.`),
    gap && renderGap({ kind: "state", reason: gap }),
  );
}
