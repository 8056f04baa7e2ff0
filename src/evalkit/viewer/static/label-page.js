// The queue in which a person labels a random sample. The server withholds each verdict until then.

const DEFAULT_SAMPLE_SIZE = 50;
const SAMPLE_SIZE_STEP = 25;

function renderVerdict({ label, verdict, trial }, runId) {
  if (!verdict) {
    const condition = label ? "every criterion of this transcript" : "this transcript";
    return createElement("p.muted", `The judge's verdict is hidden until you label ${condition}.`);
  }
  const isDecided = verdict.judged && verdict.outcome !== "undecided";
  const agreement = (verdict.outcome === "passed") === label.passed ? "agrees" : "disagrees";
  const { case: key, target, repeat } = trial;
  return [
    createElement("h4", isDecided ? `The judge ${agreement}` : "The judge gave no verdict"),
    renderCheckList([{ ...verdict, criterion: null }], true),
    createElement(
      "p.about",
      createElement(
        "a",
        { href: buildLink({ run: runId, case: key, target, repeat }) },
        `${key} on ${target}`,
      ),
    ),
  ];
}

class LabelPage {
  /** `sample` is `{ size, seed, check }`, and `queue` is the server's list of its items. */
  constructor(runId, sample, queue) {
    Object.assign(this, { runId, sample, queue, title: `Label ${queue.suite}` });
    this.progress = createElement("div.stack.label-progress");
    this.errorNotice = createElement("div");
    this.body = createElement("div.label-item", { tabindex: -1 });
    this.element = createElement(
      "div.stack",
      this.renderHeading(),
      this.progress,
      this.errorNotice,
      this.body,
    );
  }

  renderHeading() {
    const { runId, sample, queue } = this;
    const options = [["", "All checks"], ...queue.checks.map((name) => [name, name])];
    const selectCheck = (check) => updateRoute({ check, item: null });
    const details = [
      `Up to ${formatCount(sample.size, "random trial")} of each target, equal transcripts once`,
      `seed ${sample.seed}`,
    ];
    const runLink = createElement("a", { href: buildLink({ run: runId }) }, `run ${runId}`);
    return createElement(
      "div.row.spread",
      createElement(
        "div.title",
        createElement("h1", this.title),
        createElement("p.about", joinParts(details), " \u00b7 ", runLink),
      ),
      queue.checks.length > 1 && renderSelect("Check", options, sample.check, selectCheck),
    );
  }

  /** The index after the last item displays the summary. The route counts items from 1. */
  update({ item }) {
    const { items } = this.queue;
    const requestedIndex = /^[1-9]\d*$/.test(item) ? Math.min(item - 1, items.length) : null;
    const unlabelledIndex = items.findIndex((each) => !each.isLabelled);
    const index = requestedIndex ?? (unlabelledIndex < 0 ? items.length : unlabelledIndex);
    if (index !== this.index) this.showItem(index);
  }

  step(by) {
    const index = this.index + by;
    if (index >= 0 && index <= this.queue.items.length) this.showItem(index);
  }

  /** Open the next item without a label, continuing from the start. */
  openNextProblem() {
    const indexes = this.queue.items.flatMap((item, index) => (item.isLabelled ? [] : [index]));
    if (indexes.length) this.showItem(indexes.find((index) => index > this.index) ?? indexes[0]);
  }

  countLabels() {
    const { items } = this.queue;
    const labelledCount = items.filter((item) => item.isLabelled).length;
    const skippedCount = items.slice(0, this.index).filter((item) => !item.isLabelled).length;
    return { labelledCount, skippedCount, totalCount: items.length };
  }

  drawProgress() {
    const { labelledCount, skippedCount, totalCount } = this.countLabels();
    const item = this.queue.items[this.index];
    const counts = [
      item && `Item ${formatInteger(this.index + 1)}`,
      `${formatInteger(labelledCount)} of ${formatInteger(totalCount)} labelled`,
      skippedCount && `${formatInteger(skippedCount)} skipped`,
    ];
    const renderStepButton = (label, key, by, disabled) =>
      renderButton([label, createElement("kbd", key)], () => this.step(by), { disabled });
    preserveFocus(this.progress, () =>
      setChildren(
        this.progress,
        createElement(
          "div.row.spread",
          createElement("span", { role: "status" }, joinParts(counts)),
          createElement(
            "div.row",
            renderStepButton("Previous", "k", -1, this.index === 0),
            renderStepButton(item && !item.isLabelled ? "Skip" : "Next", "j", 1, !item),
          ),
        ),
        createElement("progress", { value: labelledCount, max: totalCount, "aria-label": "Labels" }),
      ),
    );
  }

  async showItem(index) {
    const requestToken = (this.requestToken = {});
    this.index = index;
    history.replaceState(null, "", extendLink({ item: index + 1 }));
    // The form is removed at once, so that a key cannot label the previous item.
    setChildren(this.body);
    this.drawProgress();
    await lastLabelWrite;
    const item = this.queue.items[index];
    const content = item
      ? await this.renderItem(item).catch((error) => renderNotice("errored", error.message))
      : this.renderSummary();
    if (requestToken !== this.requestToken) return;
    setChildren(this.body, content).focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  async renderItem(item) {
    const { runId: run, sample } = this;
    const query = { run, ...sample, key: item.key };
    const data = await fetchJson("label-item", query);
    const [verdict, transcript] = [createElement("div.verdict"), createElement("div.transcript")];
    const draw = (current) => {
      setChildren(verdict, renderVerdict(current, run));
      const trial = { ...current, checks: current.verdict ? [current.verdict] : [] };
      bindAttachments(trial, (digest) => fetchAttachment({ ...query, digest }));
      setChildren(transcript, renderTranscript({ transcripts: true }, trial));
    };
    const save = async (passed, note) => {
      const label = await saveLabel({ run, sample, key: item.key, passed, note }).catch((error) => {
        const message = `The label of item ${this.queue.items.indexOf(item) + 1} was not saved.`;
        if (!form.isConnected)
          setChildren(this.errorNotice, renderNotice("errored", message, " ", error.message));
        throw error;
      });
      item.isLabelled = true;
      setChildren(this.errorNotice);
      this.drawProgress();
      fetchJson("label-item", query).then(draw, (error) => setChildren(verdict, error.message));
      return label;
    };
    const form = renderLabelForm(data, { save, describe: (label) => label && "Saved" });
    draw(data);
    const question = createElement(
      "div.card.check",
      createElement("strong", data.check),
      renderCollapsibleText("p.prose.criterion", data.criterion),
      form,
    );
    return createElement(
      "section.trial",
      createElement(
        "section.checks",
        createElement("h4", "Does the transcript meet this criterion?"),
        question,
        verdict,
      ),
      transcript,
    );
  }

  renderSummary() {
    const { skippedCount } = this.countLabels();
    const size = this.sample.size + SAMPLE_SIZE_STEP;
    const message = skippedCount
      ? `You skipped ${formatCount(skippedCount, "item")}. Each one widens the interval, ` +
        "and the sample ends where more than 10% are skipped."
      : "This sample is labelled.";
    const link = (href, text) => createElement("a.button", { href }, text);
    return createElement(
      "div.card.padded.stack",
      createElement("p", message),
      createElement(
        "div.row",
        link(buildLink({ run: this.runId }), "See the corrected rates"),
        skippedCount && renderButton("Label the skipped items", () => this.openNextProblem()),
        this.queue.canExtend && link(extendLink({ size, item: null }), "Extend the sample"),
      ),
    );
  }
}

async function buildLabelPage({ run = INITIAL_DATA.first, size, seed, check }) {
  const query = { size: size ?? DEFAULT_SAMPLE_SIZE, seed: seed ?? 0, ...(check && { check }) };
  await lastLabelWrite;
  const queue = await fetchJson("label-queue", { run, ...query });
  const sample = { ...query, size: Number(query.size), seed: Number(query.seed) };
  return new LabelPage(queue.run, sample, queue);
}
