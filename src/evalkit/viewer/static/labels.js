// The form in which a person labels one judged check.

const MAX_NOTE_LENGTH = 10_000;
const LABEL_KEYS = { p: "[data-label=passed]", f: "[data-label=failed]", m: "input" };

let lastLabelWrite = Promise.resolve();

/** Store a label. Writes are sequential, since the latest label supersedes the earlier ones. */
function saveLabel(request) {
  const write = lastLabelWrite.then(() => postJson("labels", request));
  lastLabelWrite = write.catch(() => {});
  return write;
}

/** `save(passed, note)` stores a label and returns it. `describe(label)` returns its status text. */
function renderLabelForm({ check, label }, { save, describe }) {
  let requestedLabel = label;
  const status = createElement("p.about", { role: "status" });
  const drawLabel = () => {
    for (const button of buttons)
      button.ariaPressed = String((button.dataset.label === "passed") === label?.passed);
    setChildren(status, describe(label));
  };
  const submit = async (passed) => {
    requestedLabel = { passed, note: note.value };
    setChildren(status, "Saving\u2026");
    try {
      label = await save(passed, note.value);
      drawLabel();
    } catch (error) {
      requestedLabel = label;
      setChildren(status, renderNotice("errored", `The label was not saved. ${error.message}`));
    }
  };
  const buttons = ["passed", "failed"].map((outcome) =>
    renderButton(
      [createElement(`span.signed.${outcome}`, outcome), createElement("kbd", outcome[0])],
      () => submit(outcome === "passed"),
      { "data-label": outcome },
    ),
  );
  const note = createElement("input", {
    type: "text",
    maxlength: MAX_NOTE_LENGTH,
    placeholder: "Note (m)",
    "aria-label": "Note",
    onblur: () => {
      if (requestedLabel && note.value !== requestedLabel.note) submit(requestedLabel.passed);
    },
    onkeydown: (event) => {
      if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
      event.preventDefault(); // Esc would also close the trial.
      event.stopPropagation();
      form.focus({ preventScroll: true });
    },
  });
  note.value = label?.note ?? "";
  const form = createElement(
    "div.label-form",
    { role: "group", "aria-label": `Your label of ${check}`, tabindex: -1 },
    createElement("div.row", createElement("span.muted", "Your label"), buttons),
    note,
    status,
  );
  drawLabel();
  return form;
}

/** Apply a key to the form that has the focus, or to the only one. Otherwise focus the first. */
function pressLabelKey(key) {
  const forms = (drawer.element.open ? drawer.element : document.querySelector("main"))
    .querySelectorAll(".label-form");
  const form = forms.length === 1 ? forms[0] : document.activeElement.closest(".label-form");
  if (!form) return forms[0]?.focus();
  const control = form.querySelector(LABEL_KEYS[key]);
  return key === "m" ? control.focus() : control.click();
}

/** Return a form for each check of a trial that can be labelled, by the check's name. */
async function loadTrialLabelForms(run, trialIndex, { checks = [] }) {
  if (!run.canLabel || !checks.some((check) => check.criterion)) return new Map();
  const describe = (label) =>
    label?.isRandomSample
      ? "Labelled in a random sample. A change here counts in calibration only."
      : joinParts([label && "Saved", "Counts in calibration, not in the corrected rate"]);
  await lastLabelWrite;
  const items = await fetchJson("labels", { run: run.id, trial: trialIndex });
  return new Map(
    items.map((item) => {
      const save = (passed, note) =>
        saveLabel({ run: run.id, trial: trialIndex, check: item.check, passed, note });
      return [item.check, renderLabelForm(item, { save, describe })];
    }),
  );
}
