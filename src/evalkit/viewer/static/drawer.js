// The panel that shows one trial, or two side by side.

function renderCaseHeading({ key, description }) {
  const identifiers = [
    description.scenario,
    `${key}/v${description.version}`,
    description.grader,
    description.origin,
  ];
  return [
    createElement(
      "div",
      createElement("h2", { id: "trial-title" }, description.name),
      createElement("p.about", joinParts(identifiers)),
    ),
    renderDefinitionList([
      ["Scenario", description.summary],
      ["Expected", description.expected],
    ]),
  ];
}

async function copyLink({ target }) {
  setChildren(target, (await copyText(location.href)) ? "Copied" : "Copy the address bar");
}

/** Write the displayed repeats into the URL, so that a copied link opens the same trials. */
function pinRepeats(sides) {
  const repeats = sides.flatMap((side) => {
    const cell = side.item && side.run.repeats > 1 && side.run.getCell(side.item, side.target);
    return cell ? [[side.repeatKey, getRoute()[side.repeatKey] || cell.worstRepeat]] : [];
  });
  history.replaceState(history.state, "", extendLink(Object.fromEntries(repeats)));
}

class Drawer {
  constructor() {
    const oncancel = (event) => {
      event.preventDefault();
      this.close();
    };
    const onclick = (event) => event.target === this.element && this.close();
    const attributes = { "aria-labelledby": "trial-title", oncancel, onclick };
    this.bar = createElement("div.drawer-bar");
    this.body = createElement("div.drawer-body.stack", { tabindex: -1 });
    this.element = createElement("dialog.drawer", attributes, this.bar, this.body);
  }

  /** `step(by)` returns the route of another case, if there is one. */
  async show({ sides, step, controls }) {
    const requestToken = (this.requestToken = {});
    pinRepeats(sides);
    const item = sides.findLast((side) => side.item)?.item;
    const panes = await Promise.all(item ? sides.map(renderTrialPane) : []).catch((error) => [
      renderNotice("errored", error.message),
    ]);
    if (requestToken !== this.requestToken) return;
    const renderStepButton = (label, by) =>
      renderButton(label, () => updateRoute(step(by)), { disabled: !step(by) });
    const close = renderButton("Close", () => this.close());
    const toggleRaw = () => {
      textDisplay.isRaw = !textDisplay.isRaw;
      this.show({ sides, step, controls });
    };
    const actions = createElement(
      "div.row",
      renderStepButton("Previous", -1),
      renderStepButton("Next", 1),
      renderButton("Raw", toggleRaw, { "aria-pressed": String(textDisplay.isRaw) }),
      renderButton("Copy link", copyLink),
    );
    const notFound = createElement(
      "h2",
      { id: "trial-title" },
      `There is no case ${getRoute().case} here.`,
    );
    preserveFocus(this.element, () => {
      setChildren(
        this.bar,
        createElement("div.row", controls),
        createElement("div.row", actions, close),
      );
      setChildren(
        this.body,
        item ? [renderCaseHeading(item), createElement("div.panes", panes)] : notFound,
      );
    });
    const firstMatch = highlightMatches(this.body);
    const keepsFocus = this.element.open && this.element.contains(document.activeElement);
    const trialKey = JSON.stringify(Object.keys(NO_TRIAL).map((name) => getRoute()[name]));
    const isNewTrial = !this.element.open || trialKey !== this.trialKey;
    if (!this.element.open) this.element.showModal();
    if (!keepsFocus) this.body.focus();
    if (isNewTrial) this.scrollToEvidence(firstMatch ?? this.body.querySelector(".deciding"));
    Object.assign(this, { item, sides, step, trialKey });
  }

  /** Scroll to the top, and from there to `element` if it is not entirely visible. */
  scrollToEvidence(element) {
    this.body.scrollTop = 0;
    const { bottom, height } = element?.getBoundingClientRect() ?? {};
    if (bottom > innerHeight)
      element.scrollIntoView({ block: height > this.body.clientHeight ? "start" : "center" });
  }

  close() {
    this.hide(); // At once, because a second Esc during the navigation would go back twice.
    closeTrialRoute();
  }

  hide() {
    this.requestToken = null;
    this.element.close();
  }

  stepRepeat(by) {
    const side = this.sides.find(({ repeatKey }) => repeatKey === "repeat");
    const cell = side.item && side.run.getCell(side.item, side.target);
    const repeat = cell && (getSelectedRepeat(side, cell) ?? -by) + by;
    if (cell?.statuses[repeat]) updateRoute({ repeat });
  }
}

const drawer = new Drawer();
