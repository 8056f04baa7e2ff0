// Classifications: figures by class, and a confusion matrix whose cells link to their trials.

const MAX_MATRIX_LABELS = 150;
const MAX_SPACIOUS_LABELS = 20;
const MAX_CLASS_ROWS = 200;

function formatLabel(label) {
  if (label == null) return "(none)";
  // Quotes distinguish labels that differ only in whitespace, which HTML collapses.
  return /^$|^\s|\s$|\s\s|^\(none\)$/.test(label) ? JSON.stringify(label) : label;
}

const formatLabelPair = (labels, expected, predicted) =>
  `expected ${formatLabel(labels[expected])}, predicted ${formatLabel(labels[predicted])}`;

function selectCellTrials(run, index, target, expected, predicted) {
  const classification = run.classifications[index];
  if (!classification) return null;
  const trialIndexes = new Set();
  for (const [trialIndex, pair] of classification.pairs.entries()) {
    const isMatch = pair?.[0] === expected && pair[1] === predicted;
    if (isMatch && run.getTargetIndex(trialIndex) === target) trialIndexes.add(trialIndex);
  }
  return { label: formatLabelPair(classification.labels, expected, predicted), trialIndexes };
}

/** A cell's shade is its fraction of the row, so that a rare class is as visible as any other. */
function renderMatrix(labels, { classes, cells, missing_count: missingCount }, renderCellLink) {
  if (classes.length > MAX_MATRIX_LABELS)
    return createElement("p.muted", `A matrix is drawn for up to ${MAX_MATRIX_LABELS} labels.`);
  const columns = [...classes.map(({ index }) => index), ...(missingCount ? [labels.length - 1] : [])];
  const counts = new Map(cells.map(([expected, predicted, n]) => [`${expected}.${predicted}`, n]));
  const renderLabel = (index, scope) => {
    const text = formatLabel(labels[index]);
    const attributes = { scope, title: escapeUnprintable(text) };
    return createElement("th", attributes, createElement("span", text));
  };
  const renderRow = ({ index: expected, support }) => {
    const renderCell = (predicted) => {
      const count = counts.get(`${expected}.${predicted}`);
      if (!count) return createElement("td");
      const tone = expected === predicted ? "passed" : "failed";
      const shade = Math.round(15 + (45 * count) / support);
      const background = `color-mix(in srgb, var(--${tone}) ${shade}%, transparent)`;
      const link = renderCellLink(expected, predicted, count);
      return createElement("td", { style: { background } }, link);
    };
    return createElement("tr", renderLabel(expected, "row"), columns.map(renderCell));
  };
  const header = createElement(
    "tr",
    createElement("th", "Expected \u2193 Predicted \u2192"),
    columns.map((index) => renderLabel(index, "col")),
  );
  const table = createElement(
    columns.length > MAX_SPACIOUS_LABELS ? "table.dense" : "table",
    createElement("thead", header),
    createElement("tbody", classes.filter(({ support }) => support).map(renderRow)),
  );
  return createElement("div.card.matrix", table);
}

/** Render the first rows of `items`. `listCells` returns the contents of a row's cells. */
function renderClassTable(heading, titles, items, listCells) {
  const renderRow = (item) =>
    createElement(
      "tr",
      listCells(item).map((cell) => createElement("td", cell)),
    );
  const rows = items.slice(0, MAX_CLASS_ROWS).map(renderRow);
  const omittedCount = items.length - rows.length;
  return createElement(
    "section.stack.class-table",
    createElement("h3", heading),
    rows.length ? renderTable(titles, rows) : createElement("p.empty", "None."),
    omittedCount && createElement("p.muted", `And ${formatInteger(omittedCount)} more.`),
  );
}

function renderClassification(run, index, target) {
  const { name, labels, targets } = run.classifications[index];
  const summary = targets[target];
  if (!summary) return null;
  const renderCellLink = (expected, predicted, count) => {
    const href = buildFilterLink({ trials: `cell.${index}.${target}.${expected}.${predicted}` });
    const title = escapeUnprintable(
      `${formatCount(count, "trial")}: ${formatLabelPair(labels, expected, predicted)}`,
    );
    return createElement("a", { href, title, "aria-label": title }, formatInteger(count));
  };
  const confusions = renderClassTable(
    "Confusions, most frequent first",
    ["Expected", "Predicted", "Trials"],
    summary.cells.filter(([expected, predicted]) => expected !== predicted),
    (cell) => [formatLabel(labels[cell[0]]), formatLabel(labels[cell[1]]), renderCellLink(...cell)],
  );
  const classes = renderClassTable(
    "Classes, lowest F1 first",
    ["Class", "Precision", "Recall", "F1", "Support"],
    summary.classes.toSorted((a, b) => a.f1 - b.f1 || b.support - a.support),
    (figures) => [
      formatLabel(labels[figures.index]),
      ...[figures.precision, figures.recall, figures.f1].map((ratio) => ratio.toFixed(3)),
      formatInteger(figures.support),
    ],
  );
  const { accuracy } = summary;
  return createElement(
    "section.stack",
    createElement("h2", formatMeasureTitle(run, name, target)),
    renderDefinitionList([
      ["Accuracy (95% interval)", `${formatPercent(accuracy.value)} (${formatInterval(accuracy)})`],
      ["Macro F1", summary.macro_f1.toFixed(4)],
      ["Weighted F1", summary.weighted_f1.toFixed(4)],
      ["No prediction", formatCount(summary.missing_count, "trial")],
    ]),
    createElement("div.cards", confusions, classes),
    renderMatrix(labels, summary, renderCellLink),
  );
}

function renderClassifications(run) {
  return run.classifications.map((_, index) =>
    run.targets.map((_, target) => renderClassification(run, index, target)),
  );
}
