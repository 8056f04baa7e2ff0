// The case-by-target grid, with its filters.

const PAGE_SIZE = 100;
const MAX_REPEAT_MARKS = 10;

/** The link applies `routeChanges`, and opens a repeat that is in `matches`, if any. */
function renderGridCell(run, item, target, routeChanges, matches) {
  const cell = run.getCell(item, target);
  if (!cell) return createElement("td.muted", "not in this run");
  const match = cell.statuses.findIndex((_, repeat) => matches?.has(cell.first + repeat));
  const href = extendLink({
    ...NO_TRIAL,
    case: item.key,
    ...routeChanges,
    repeat: match < 0 ? null : match,
  });
  const causes = run.getCauses(cell.first + cell.worstRepeat).join(", ");
  const marks =
    run.repeats <= MAX_REPEAT_MARKS && cell.statuses.map((s) => createElement(`span.mark.${s}`));
  const repeats = run.repeats > 1 &&
    cell.status !== "skipped" && [
      createElement("span.marks", { "aria-hidden": "true" }, marks),
      createElement("span.muted", `${cell.passes}/${run.repeats} passed`),
    ];
  const cause = causes && createElement("span.cause", { title: escapeUnprintable(causes) }, causes);
  const notes = renderTags([cell.change, match >= 0 && "match"]);
  const badge = renderBadge(cell.status, formatStatus(cell.status, run.live));
  const attributes = { href, onclick: openTrialRoute, "data-status": cell.status };
  return createElement(
    "td",
    createElement("a.cell", attributes, badge, repeats, notes, cause),
  );
}

function renderCaseCell(item) {
  const name = createElement(
    "div.row",
    createElement("span", item.key),
    renderTags(item.description.tags),
  );
  const onclick = (event) => {
    const row = event.currentTarget.parentNode;
    const links = STATUSES_BY_SEVERITY.map((s) => row.querySelector(`a[data-status="${s}"]`));
    if (getSelection().isCollapsed) links.find(Boolean)?.click();
  };
  return createElement(
    "th",
    { scope: "row", onclick },
    name,
    createElement("div.about", item.description.name),
  );
}

function renderGridRow(run, { item }, matches, scoreColumns) {
  const cells = run.targets.map((target, n) => renderGridCell(run, item, n, { target }, matches));
  const scores = scoreColumns.map((column) => renderScoreCell(run, item, column));
  return createElement("tr", { "data-case": item.index }, renderCaseCell(item), cells, scores);
}

function renderPager(page, total) {
  const [first, last] = [page * PAGE_SIZE + 1, Math.min(total, (page + 1) * PAGE_SIZE)];
  const renderPageButton = (label, by, disabled) =>
    renderButton(label, () => updateRoute({ page: page + by + 1 }), { disabled });
  return [
    createElement(
      "span.muted",
      `${formatInteger(first)} to ${formatInteger(last)} of ${formatCount(total, "case")}`,
    ),
    renderPageButton("Previous", -1, page === 0),
    renderPageButton("Next", 1, last === total),
  ];
}

class Grid {
  constructor(run) {
    this.setRun(run);
    this.input = createElement("input", {
      type: "search",
      placeholder: "Search cases",
      "aria-label": "Search cases",
      oninput: () => updateRoute({ q: this.input.value, page: null }),
    });
    this.controls = createElement("div.controls");
    this.body = createElement("div.grid");
    this.progress = createElement("span.muted", { role: "status" });
    this.pages = createElement("div.row");
    const footer = createElement("div.row.spread", this.progress, this.pages);
    this.element = createElement(
      "div.stack",
      createElement("div.toolbar", this.input, this.controls),
      this.body,
      footer,
    );
  }

  /** Replace the run. The next `update` redraws the grid and repeats the transcript search. */
  setRun(run) {
    this.run = run;
    this.rows = buildRows(run);
    this.filterNames = Object.keys(CASE_FILTERS).filter((name) =>
      this.rows.some((row) => CASE_FILTERS[name](row.cells)),
    );
    this.search = { matches: new Set(), ...this.search, isStale: true };
    this.lastRender = null;
  }

  update(values) {
    const { q, deep, show, tag, check, trials, sort, page, tab } = values;
    const lastRender = JSON.stringify([q, deep, show, tag, check, trials, sort, page, tab]);
    if (lastRender === this.lastRender) return;
    this.lastRender = lastRender;
    if (document.activeElement !== this.input) this.input.value = q ?? "";
    this.selection = selectTrials(this.run, trials);
    this.searchTranscripts(getSearchPhrase());
    this.draw();
  }

  async searchTranscripts(query) {
    const isSameQuery = query === this.search.query;
    if (isSameQuery && !this.search.isStale) return;
    const matches = isSameQuery ? this.search.matches : new Set();
    const search = (this.search = { query, matches, busy: Boolean(query) });
    if (!query) return;
    try {
      await sleep(200); // Debounces typing.
      for await (const trialIndexes of searchTrials(this.run, query)) {
        if (search !== this.search) return;
        for (const trialIndex of trialIndexes) search.matches.add(trialIndex);
      }
    } catch (error) {
      search.problem = `The search is incomplete. ${error.message}`;
    }
    search.busy = false;
    if (search === this.search) this.draw();
  }

  renderFilterControls({ deep, show, tag, check, trials, sort }, candidateRows) {
    const set = (changes) => updateRoute({ ...changes, page: null });
    const toggle = (name, value, on, ...label) =>
      renderButton(label, () => set({ [name]: on ? null : value }), { "aria-pressed": String(on) });
    const chips = this.filterNames.map((name) => {
      const size = candidateRows.filter((row) => CASE_FILTERS[name](row.cells)).length;
      const signed = STATUSES_BY_SEVERITY.includes(name) ? `.signed.${name}` : "";
      const text = FILTER_LABELS[name] ?? formatStatus(name, this.run.live);
      const label = createElement(`span${signed}`, text);
      return toggle(
        "show",
        name,
        show === name,
        label,
        createElement("span.muted", formatInteger(size)),
      );
    });
    const known = [
      ...new Set(this.run.descriptions.flatMap((description) => description.tags)),
    ].sort();
    const tagOptions = [["", "All tags"], ...known.map((name) => [name, name])];
    const orders = [
      ["", "Worst first"],
      ["suite", "Suite order"],
      ["slowest", "Slowest first"],
    ];
    if (this.run.costs) orders.push(["costliest", "Costliest first"]);
    for (const { id, title } of listScoreColumns(this.run))
      orders.push([id, `Lowest ${title} first`], [`-${id}`, `Highest ${title} first`]);
    return [
      this.run.transcripts && toggle("deep", 1, Boolean(deep), "in transcripts"),
      check && toggle("check", check, true, `check: ${check}`),
      this.selection && toggle("trials", trials, true, this.selection.label),
      known.length && renderSelect("Tag", tagOptions, tag, (name) => set({ tag: name })),
      renderSelect("Order", orders, sort, (name) => set({ sort: name })),
      createElement("div.chips", { role: "group", "aria-label": "Cases by status" }, chips),
    ];
  }

  draw() {
    const { run, search } = this;
    const values = getRoute();
    const candidateRows = selectRows(run, this.rows, values, search.matches, this.selection);
    preserveFocus(this.controls, () =>
      setChildren(this.controls, this.renderFilterControls(values, candidateRows)),
    );
    this.selectedRows = Object.hasOwn(CASE_FILTERS, values.show)
      ? candidateRows.filter((row) => CASE_FILTERS[values.show](row.cells))
      : candidateRows;
    const total = this.selectedRows.length;
    const lastPage = Math.ceil(total / PAGE_SIZE) - 1;
    const page = Math.max(0, Math.min((parseInt(values.page) || 1) - 1, lastPage));
    const displayed = this.selectedRows.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    const clear = createElement("a", { href: extendLink(NO_FILTERS) }, "Clear the filters");
    const matches = this.selection?.trialIndexes ?? search.matches;
    const scoreColumns = listDisplayedScoreColumns(run, values.sort);
    const rows = displayed.map((row) => renderGridRow(run, row, matches, scoreColumns));
    const scoreHeaders = scoreColumns.map((column) => renderScoreHeader(column, values.sort));
    const titles = ["Case", ...run.targets, ...scoreHeaders];
    const canSearchTranscripts = values.q && !values.deep && run.transcripts;
    const suggestion = canSearchTranscripts && [
      createElement("a", { href: extendLink({ deep: 1 }) }, "Search the transcripts"),
      " \u00b7 ",
    ];
    const none = search.busy ? "Searching\u2026" : ["No case fits. ", suggestion, clear];
    preserveFocus(this.body, () =>
      setChildren(this.body, total ? renderTable(titles, rows) : createElement("p.empty", none)),
    );
    const tally = `${formatInteger(total)} of ${formatCount(this.rows.length, "case")}`;
    setChildren(
      this.progress,
      search.problem ?? (search.busy ? "Searching transcripts\u2026" : tally),
    );
    if (page !== (this.page ?? page)) this.element.scrollIntoView();
    this.page = page;
    preserveFocus(this.pages, () =>
      setChildren(this.pages, lastPage > 0 && renderPager(page, total)),
    );
  }

  /** Return the route of the next matching case in direction `by`, preferring `target`. */
  findAdjacentCase(key, target, by, predicate = () => true) {
    const { run, selectedRows } = this;
    const start = selectedRows.findIndex((row) => row.item.key === key);
    for (let index = start + by; selectedRows[index]; index += by) {
      const { item } = selectedRows[index];
      const isMatch = (name) => {
        const cell = run.getCell(item, run.targets.indexOf(name));
        return cell && predicate(cell);
      };
      const name = [target ?? run.targets[0], ...run.targets].find(isMatch);
      if (name === undefined) continue;
      const page = index < PAGE_SIZE ? null : Math.floor(index / PAGE_SIZE) + 1;
      return { case: item.key, target: name, repeat: null, "beside-repeat": null, page };
    }
    return null;
  }

  focusCell(item, target) {
    const row = this.body.querySelector(`[data-case="${item.index}"]`);
    row?.cells[target + 1].querySelector("a")?.focus();
  }
}
