// Copying a trial as the source of a regression case.

async function loadRegressionCase(run, trialIndex) {
  if (!INITIAL_DATA.run)
    return (await fetchJson("regression-case", { run: run.id, trial: trialIndex })).source;
  const { regressionCase } = await run.loadTrial(trialIndex);
  if (regressionCase) return regressionCase;
  throw new Error("This file does not include this trial's case. Use `evalkit view` to copy it.");
}

/** Return a button, and the element that displays the source once it is copied. */
function renderRegressionCaseControl(run, trialIndex) {
  const output = createElement("div.regression-case", { hidden: true });
  const copyCase = async () => {
    try {
      const source = await loadRegressionCase(run, trialIndex);
      const message = (await copyText(source))
        ? "Copied. Save it as a Python module."
        : "The browser refused to copy it. Select the code, and copy it yourself.";
      const status = createElement("span", { role: "status" }, message);
      const hide = renderButton("Hide", () => {
        output.hidden = true;
        button.focus();
      });
      const code = createElement("pre.card.padded", { tabindex: 0 }, source);
      setChildren(output, createElement("div.row.spread", status, hide), code);
    } catch (error) {
      setChildren(output, renderNotice("undecided", error.message));
    }
    output.hidden = false;
  };
  const button = renderButton("Copy as a regression case", copyCase, { class: "copy-case" });
  return { button, output };
}
