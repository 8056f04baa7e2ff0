// Keyboard use.

const KEY_HELP = [
  ["j k", "Next or previous case"],
  ["h l", "Previous or next target"],
  ["Enter", "Open the trial"],
  ["n", "Next case that did not pass"],
  ["[ ]", "Previous or next repeat"],
  ["b", "Put another target beside this one"],
  ["c", "Copy the trial as a regression case"],
  ["Esc", "Close the trial"],
  ...(INITIAL_DATA.run
    ? []
    : [
        ["p f", "Label a judged check passed or failed"],
        ["m", "Write the label's note"],
        ["L", "Label a random sample"],
      ]),
  ["/", "Search"],
  ["t", "Light or dark"],
  ["?", "These keys"],
];
const MOVES = { j: [1, 0], k: [-1, 0], h: [0, -1], l: [0, 1] };
const ARROWS = { ArrowDown: "j", ArrowUp: "k", ArrowLeft: "h", ArrowRight: "l" };
const SCROLL_KEYS = ["PageDown", "PageUp", "Home", "End", "ArrowDown", "ArrowUp"];

const keyHelp = createElement(
  "dialog.help.card",
  { "aria-label": "Keys" },
  createElement(
    "div.row.spread",
    createElement("h2", "Keys"),
    renderButton("Close", () => keyHelp.close()),
  ),
  renderDefinitionList(
    KEY_HELP.map(([keys, effect]) => [
      keys.split(" ").map((key) => createElement("kbd", key)),
      effect,
    ]),
  ),
);

/** Move the focus among the links of the table's cells. */
function moveInTable(down, right) {
  const from = document.activeElement.closest("td");
  if (!from) return document.querySelector("main td a")?.focus();
  const sibling = (down || right) > 0 ? "nextElementSibling" : "previousElementSibling";
  for (let next = (down ? from.parentElement : from)[sibling]; next; next = next[sibling]) {
    const link = next.cells?.[from.cellIndex]?.querySelector("a") ?? next.querySelector("a");
    if (link) return link.focus();
  }
}

function findKeyAction(key, page) {
  const open = drawer.element.open;
  const inCell = !open && document.activeElement.closest("td");
  const [down, right] = MOVES[inCell ? (ARROWS[key] ?? key) : key] ?? [];
  if (Object.hasOwn(LABEL_KEYS, key)) return () => pressLabelKey(key);
  if (down && page.step) return () => page.step(down);
  if (down !== undefined && !open) return () => moveInTable(down, right);
  if (down) return () => updateRoute(drawer.step(down));
  if (right) return () => page.stepTarget?.(right);
  return {
    n: () => page.openNextProblem?.(),
    b: () => open && page.toggleBeside?.(),
    c: () => open && drawer.body.querySelector(".copy-case")?.click(),
    "[": () => open && drawer.stepRepeat(-1),
    "]": () => open && drawer.stepRepeat(1),
    "/": () => document.querySelector("input[type=search]")?.select(),
    L: () => page.run?.canLabel && location.assign(buildLabelLink(page.run)),
    t: toggleTheme,
    "?": () => keyHelp.showModal(),
  }[key];
}

function handleKey(event, page) {
  // AltGr, which types [ and ] on many keyboards, arrives as Ctrl with Alt.
  if (event.metaKey || event.ctrlKey !== event.altKey || keyHelp.open) return;
  if (event.target.matches("input[type=search]") && ["Enter", "ArrowDown"].includes(event.key)) {
    event.preventDefault();
    return moveInTable(1, 0);
  }
  // The browser scrolls only the ancestors of the focused element.
  if (drawer.element.open && SCROLL_KEYS.includes(event.key)) {
    if (!event.target.closest("select, .drawer-body")) drawer.body.focus({ preventScroll: true });
  }
  const action = !event.target.matches("input, select, textarea") && findKeyAction(event.key, page);
  if (action) {
    event.preventDefault();
    if (!(event.repeat && Object.hasOwn(LABEL_KEYS, event.key))) action();
  }
}
