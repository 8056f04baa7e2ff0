// Pass rate, scores and cost over a suite's latest runs.

const TREND_RUNS = 30;
const SHAPES = ["\u25cf", "\u25a0", "\u25b2", "\u25c6", "\u25bc"];
const PLOT = { width: 560, height: 200, left: 56, right: 544, top: 12, bottom: 172 };
const AXIS_DATE_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});

/** The next of 1, 2, 4, 6, 8 and 10 times a power of ten, so that half of it is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.9999);
}

/** `measure` gives `{ value, low, high }` for a target in a run, or nothing if that is unknown. */
function renderChart(title, runs, { measure, format, maximum }) {
  const names = [...new Set(runs.flatMap((run) => run.targets.map((target) => target.name)))];
  const series = names.map((name) =>
    runs.flatMap((run, index) => {
      const target = run.targets.find((each) => each.name === name);
      const measured = target && measure(target);
      return measured ? [{ run, index, target, ...measured }] : [];
    }),
  );
  const values = series.flat().flatMap(({ value, low, high }) => [low ?? value, high ?? value]);
  const card = (...parts) =>
    createElement("figure.card.padded.stack.chart", createElement("h2", title), parts);
  if (!values.length) return card(createElement("p.empty", "No run reported this."));

  const [lowest, highest] = [Math.min(0, ...values), Math.max(0, ...values)];
  const bottom = lowest && -roundUp(-lowest);
  const top = maximum ?? (highest ? roundUp(highest) : Number(!bottom));
  const x = (index) => PLOT.left + ((index + 0.5) / runs.length) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - ((value - bottom) / (top - bottom)) * (PLOT.bottom - PLOT.top);
  const label = (text, x, y, anchor) =>
    createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const renderGridLine = (value) => [
    createSvgElement("line", {
      class: "rule",
      x1: PLOT.left,
      x2: PLOT.right,
      y1: y(value),
      y2: y(value),
    }),
    label(format(value), PLOT.left - 8, y(value) + 4, "end"),
  ];
  const renderDate = (run, x, anchor) =>
    label(AXIS_DATE_FORMAT.format(run.started * 1000), x, 194, anchor);
  const dates = [
    renderDate(runs[0], PLOT.left, "start"),
    renderDate(runs.at(-1), PLOT.right, "end"),
  ];
  // Series are offset horizontally, so that one does not hide another with the same value.
  const seriesOffset = Math.min(9, (x(1) - x(0)) / (names.length + 1));
  for (const [n, points] of series.entries()) {
    for (const point of points)
      point.cx = x(point.index) + (n - (names.length - 1) / 2) * seriesOffset;
  }
  const renderPoint = ({ run, cx, target, value, low, high, missingCount }, shape) => {
    const counts = listNonzeroCounts(target.counts).map(
      ([status, n]) => `${n} ${formatStatus(status)}`,
    );
    const description = joinParts([
      `${target.name}: ${format(value)}`,
      missingCount && `${formatCount(missingCount, "value")} missing`,
      ...counts,
      formatDateTime(run.started),
    ]);
    const sign = label(shape, cx, y(value) + 4, "middle");
    return [
      high != null &&
        createSvgElement("line", { class: "whisker", x1: cx, x2: cx, y1: y(low), y2: y(high) }),
      createSvgElement(
        "a",
        { href: buildLink({ run: run.id }), tabindex: -1 },
        createSvgElement("title", description),
        sign,
      ),
    ];
  };
  // There are as many colors as shapes, and each round of colors shifts the shapes by one.
  const getColorIndex = (n) => n % SHAPES.length;
  const getShape = (n) => SHAPES[(n + Math.floor(n / SHAPES.length)) % SHAPES.length];
  const lines = series.map((points, n) => {
    const line = createSvgElement("polyline", {
      points: points.map((p) => `${p.cx},${y(p.value)}`),
    });
    const marks = points.map((point) => renderPoint(point, getShape(n)));
    return createSvgElement("g", { class: `series-${getColorIndex(n)}` }, line, marks);
  });
  const key = (name, n) =>
    createElement(
      `span.series-${getColorIndex(n)}`,
      createElement("span.shape", getShape(n)),
      " ",
      name,
    );
  const frame = { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "group", "aria-label": title };
  const axes = [[bottom, (bottom + top) / 2, top].map(renderGridLine), dates];
  return card(
    createSvgElement("svg", frame, axes, lines),
    createElement("figcaption.legend", names.map(key)),
  );
}

function renderScoreCharts(runs) {
  const scores = runs.flatMap((run) => run.targets.flatMap((target) => target.scores));
  return [...new Set(scores.map((score) => score.name))].map((name) => {
    const measure = (target) => {
      const score = target.scores.find((each) => each.name === name);
      return score?.mean && { ...score.mean, missingCount: score.missing_count };
    };
    return renderChart(`Mean ${name}, with 95% interval`, runs, { measure, format: formatScore });
  });
}

/** Live runs, reruns, shards and hardening rounds hold only some of the cases, and are omitted. */
function selectTrendRuns(storedRuns) {
  return storedRuns
    .filter((run) => !run.live && run.kind !== "rerun" && !run.shard && !run.hardening)
    .slice(0, TREND_RUNS);
}

async function drawTrend(container, latest) {
  const runs = [];
  let lastRender = -Infinity;
  for (const run of latest) {
    runs.unshift({ ...run, ...(await fetchJson("point", { run: run.id })) });
    if (!container.isConnected) return;
    // Large runs load slowly, so the charts are redrawn as the points arrive.
    if (run !== latest.at(-1) && performance.now() - lastRender < 1000) continue;
    lastRender = performance.now();
    const rate = { measure: (target) => target.rate, format: formatPercent, maximum: 1 };
    const cost = { measure: ({ cost }) => cost != null && { value: cost }, format: formatDollars };
    setChildren(
      container,
      renderChart("Pass rate, with 95% interval", runs, rate),
      renderChart("Agent's cost a trial", runs, cost),
      renderScoreCharts(runs),
    );
  }
}
