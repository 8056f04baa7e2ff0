// Building elements. Strings only ever become text nodes, so nothing in a run can be markup.

// Controls, lone surrogates and direction overrides, which would be invisible or would mislead.
const UNPRINTABLE = /(?![\t\n]|\r\n)[\p{Cc}\p{Cs}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;
const COLLAPSED_LENGTH = 2000;

function escapeUnprintable(text) {
  return text.replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** Children may be nested lists. Empty ones, as `condition && child` gives, are left out. */
function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) element.append(child instanceof Node ? child : escapeUnprintable(String(child)));
  }
  return element;
}

function populateElement(element, content) {
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return setChildren(element, content);
}

/** `createElement("a.badge.failed", { href }, "text")`: a tag with classes, attributes if any, children. */
function createElement(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  return populateElement(element, content);
}

function createSvgElement(tag, ...content) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), content);
}

function renderButton(label, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, label);
}

/** `options` are [value, label] pairs. */
function renderSelect(label, options, value, onpick) {
  const onchange = () => onpick(element.value);
  const items = options.map(([option, text]) => createElement("option", { value: option }, text));
  const element = createElement("select", { "aria-label": label, onchange }, items);
  element.value = value ?? "";
  return element;
}

function renderTable(titles, rows) {
  const head = titles.map((title) => createElement("th", title));
  return createElement(
    "div.card.scrolls",
    createElement(
      "table",
      createElement("thead", createElement("tr", head)),
      createElement("tbody", rows),
    ),
  );
}

/** Text of any length. Laying out megabytes is slow, so long text is collapsed until a click. */
function renderCollapsibleText(selector, text, format = (source) => source) {
  if (text.length <= COLLAPSED_LENGTH || matchesSearch(text))
    return createElement(selector, { dir: "auto" }, format(text));
  const more = renderButton(`Show all ${formatCount(text.length, "character")}`, () => {
    // The button is removed, so the text takes over its focus.
    element.tabIndex = -1;
    setChildren(element, format(text)).focus({ preventScroll: true });
  });
  const element = createElement(
    selector,
    { dir: "auto" },
    format(text.slice(0, COLLAPSED_LENGTH)),
    "\u2026 ",
    more,
  );
  return element;
}

/** Text that is shown on request, if there is any. */
function renderDisclosure(title, selector, text) {
  return (
    text &&
    createElement(
      "details",
      { open: matchesSearch(text) },
      createElement("summary.muted", title),
      renderCollapsibleText(selector, text),
    )
  );
}

/** [name, value] pairs, without those that have no value. */
function renderDefinitionList(pairs) {
  const known = pairs.filter((pair) => pair && pair[1]);
  return createElement(
    "dl.facts",
    known.map(([name, value]) =>
      createElement("div", createElement("dt", name), createElement("dd", value)),
    ),
  );
}

function renderNotice(style, ...content) {
  return createElement(`div.notice.${style}`, createElement("div", content));
}

/** Redraw a part of the page, and give the focus back to the control that had it. */
function preserveFocus(part, redraw) {
  const controls = () => [...part.querySelectorAll("a, button, select")];
  const index = controls().indexOf(document.activeElement);
  redraw();
  controls()[index]?.focus({ preventScroll: true });
}

/** Write `text` to the clipboard, and return whether the browser allowed it. */
async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return false;
  }
}
