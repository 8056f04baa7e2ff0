// One trial: its result, its checks and its conversations.

const rankCheck = (check) =>
  STATUSES_BY_SEVERITY.indexOf(check.outcome) + (check.advisory ? STATUSES_BY_SEVERITY.length : 0);

/** Return `{ label, selector }` for each call that `check` cites, and each other cited message. */
function listCitations({ cites = [], cited_calls: calls = [] }) {
  const entriesWithCalls = new Set(calls.map((call) => call.entry_index));
  return [
    ...calls.map(({ entry_index: entryIndex, call_index: callIndex }) => ({
      label: `call ${callIndex + 1} of [${entryIndex}]`,
      selector: `[data-at="${entryIndex}"] [data-call="${callIndex}"]`,
    })),
    ...cites
      .filter((index) => !entriesWithCalls.has(index))
      .map((index) => ({ label: `message [${index}]`, selector: `[data-at="${index}"]` })),
  ];
}

/** Mark the first citation of the worst check that did not pass. The drawer opens there. */
function markDecidingCitation(transcript, checks = []) {
  const [citation] = checks
    .filter((check) => check.outcome !== "passed" && !check.advisory)
    .toSorted((a, b) => rankCheck(a) - rankCheck(b))
    .flatMap(listCitations);
  if (citation) transcript.querySelector(citation.selector)?.classList.add("deciding");
  return transcript;
}

function renderCitationButton({ label, selector }) {
  return renderButton(label, ({ target }) =>
    target.closest(".trial").querySelector(selector)?.focus(),
  );
}

function renderTranscript(run, trial) {
  return [
    renderConversations(run, trial),
    trial.environment && renderEnvironment(trial.environment),
  ];
}

function renderCheck(check, transcripts, labelForm) {
  const marks = [
    check.advisory && "advisory",
    check.judged ? "judged" : check.criterion && "awaits a judge",
  ];
  const cites = transcripts ? listCitations(check).map(renderCitationButton) : [];
  return createElement(
    "li.check",
    createElement(
      "div.row",
      renderBadge(check.outcome),
      createElement("strong", check.name),
      renderTags(marks),
    ),
    check.criterion && createElement("p.muted", "Criterion: ", check.criterion),
    check.detail &&
      renderCollapsibleText(check.outcome === "passed" ? "p.prose.muted" : "p.prose", check.detail),
    cites.length && createElement("div.row", cites),
    labelForm,
  );
}

function renderCheckList(checks, transcripts, labelForms) {
  const items = checks
    .toSorted((a, b) => rankCheck(a) - rankCheck(b))
    .map((c) => renderCheck(c, transcripts, labelForms?.get(c.name)));
  return createElement("ul.card", items);
}

function renderErrors({ refusal, unmet, judgment }) {
  return [
    refusal &&
      renderNotice(
        "errored",
        createElement("strong", `Not graded: ${refusal.reason}`),
        renderCollapsibleText("p.prose", refusal.detail),
        renderDisclosure("Traceback", "pre", refusal.traceback),
      ),
    unmet && renderNotice("skipped", `Not run: it needs ${unmet.join(", ")} to be set.`),
    judgment?.problem &&
      renderNotice(
        "undecided",
        createElement("strong", "The judge had trouble"),
        renderCollapsibleText("p.prose", judgment.problem),
        renderDisclosure("What it answered", "pre", judgment.answer),
      ),
  ];
}

function formatUsage({ input_tokens: inputTokens, output_tokens: outputTokens, cost } = {}) {
  const tokens =
    inputTokens != null &&
    outputTokens != null &&
    `${formatInteger(inputTokens)} + ${formatInteger(outputTokens)} tokens`;
  return joinParts([tokens, formatDollars(cost)]);
}

function renderRepeatButtons(side, cell, current) {
  const link = (status, repeat) =>
    renderButton(String(repeat), () => updateRoute({ [side.repeatKey]: repeat }), {
      class: `signed ${status}`,
      "aria-label": `Repeat ${repeat}, ${formatStatus(status, side.run.live)}`,
      "aria-pressed": String(repeat === current),
    });
  return createElement(
    "div.repeats",
    createElement("span.muted", "Repeat"),
    cell.statuses.map(link),
  );
}

/** A side is `{ run, item, target, title, repeatKey }`; the route holds its repeat.
    Return null if the route names a repeat that `cell` does not have. */
function getSelectedRepeat(side, cell) {
  const requested = getRoute()[side.repeatKey];
  if (!requested) return cell.worstRepeat;
  return /^\d+$/.test(requested) && cell.statuses[Number(requested)] ? Number(requested) : null;
}

function renderUnknownRepeat(side, cell) {
  const requested = getRoute()[side.repeatKey];
  const message = `There is no repeat ${requested}. The last repeat is ${side.run.repeats - 1}.`;
  return [renderNotice("undecided", message), renderRepeatButtons(side, cell, null)];
}

async function renderTrialPane(side) {
  const { run, item } = side;
  const cell = item && run.getCell(item, side.target);
  const title = createElement("h3", side.title);
  if (!cell)
    return createElement(
      "section.trial",
      createElement("header", title, createElement("p.empty", "Not in this run.")),
    );
  const repeat = getSelectedRepeat(side, cell);
  if (repeat === null)
    return createElement(
      "section.trial",
      createElement("header", title, renderUnknownRepeat(side, cell)),
    );
  const [status, trialIndex] = [cell.statuses[repeat], cell.first + repeat];
  const trial = status === "missing" ? {} : await run.loadTrial(trialIndex);
  const judged = trial.judgment?.calls ? formatUsage(trial.judgment.usage) : "no call was needed";
  const statistics = [formatDuration(run.seconds[trialIndex]), formatUsage(trial.usage)];
  const transcript = (trial.conversations || !run.transcripts) && renderTranscript(run, trial);
  const labelForms = await loadTrialLabelForms(run, trialIndex, trial);
  const regressionCase = trial.conversations && renderRegressionCaseControl(run, trialIndex);
  const heading = createElement(
    "header",
    createElement(
      "div.row",
      title,
      renderBadge(status, formatStatus(status, run.live)),
      createElement("span.muted", joinParts(statistics)),
      regressionCase?.button,
    ),
    regressionCase?.output,
    run.repeats > 1 && renderRepeatButtons(side, cell, repeat),
    status === "missing" &&
      renderNotice(
        "missing",
        run.live ? "This trial has not finished yet." : "The run never reached this trial.",
      ),
    renderErrors(trial),
  );
  const judge =
    trial.judgment && createElement("p.about", joinParts([`Judged by ${run.judge}`, judged]));
  const checks = trial.checks?.length && renderCheckList(trial.checks, run.transcripts, labelForms);
  return createElement(
    "section.trial",
    heading,
    checks && createElement("section.checks", createElement("h4", "Checks"), checks, judge),
    transcript && markDecidingCitation(createElement("div.transcript", transcript), trial.checks),
  );
}
