// Formatting of messages: a subset of Markdown, and JSON. Links, images and HTML remain text.

const textDisplay = { isRaw: false };

const INLINE_MARKUP = /(`[^`\n]+`|(?<![\w*])(?:\*\*[^*\s][^*\n]*\*\*|\*[^*\s][^*\n]*\*)(?![\w*]))/;
const LIST_MARKER = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const HEADING_MARKER = /^#{1,6} +/;
const QUOTE_MARKER = /^ {0,3}> ?/;
const CODE_FENCE = /^ *(`{3,}(?=[^`]*$)|~{3,})/;
const THEMATIC_BREAK = /^(?:-{3,}|\*{3,}|_{3,}) *$/;
const MAX_BLOCK_DEPTH = 8;

function renderInlineMarkup(text) {
  return text.split(INLINE_MARKUP).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("**")) return createElement("strong", part.slice(2, -2));
    return createElement(part.startsWith("`") ? "code" : "em", part.slice(1, -1));
  });
}

const countIndent = (line) => line.length - line.trimStart().length;

/** Return the index of the first line from `start` that is not a member, or the number of lines. */
function findBlockEnd(lines, start, isMember) {
  let end = start;
  while (end < lines.length && isMember(lines[end], end)) end++;
  return end;
}

// Each parser returns `[element, end]` if its kind of block begins at `lines[start]`.

function parseCodeBlock(lines, start) {
  const fence = CODE_FENCE.exec(lines[start])?.[1];
  if (!fence) return null;
  const isClosing = (line) => line.trim().startsWith(fence) && /^(.)\1*$/.test(line.trim());
  const end = findBlockEnd(lines, start + 1, (line) => !isClosing(line));
  return [createElement("pre", lines.slice(start + 1, end).join("\n")), end + 1];
}

function parseSingleLineBlock(lines, start) {
  const line = lines[start];
  if (!line.trim()) return [null, start + 1];
  if (THEMATIC_BREAK.test(line)) return [createElement("hr"), start + 1];
  if (!HEADING_MARKER.test(line)) return null;
  return [createElement("h5", renderInlineMarkup(line.replace(HEADING_MARKER, ""))), start + 1];
}

function parseBlockQuote(lines, start, depth) {
  const end = findBlockEnd(lines, start, (line) => QUOTE_MARKER.test(line));
  const content = lines.slice(start, end).map((line) => line.replace(QUOTE_MARKER, ""));
  return end > start && [createElement("blockquote", renderBlocks(content, depth + 1)), end];
}

function parseList(lines, start, depth) {
  const items = [];
  const isNumbered = LIST_MARKER.exec(lines[start])?.[2] !== undefined;
  let end = start;
  for (let match; (match = LIST_MARKER.exec(lines[end] ?? "")); ) {
    const [marker, indent, value] = match;
    if ((value !== undefined) !== isNumbered) break;
    const isNested = (line) => !line.trim() || countIndent(line) > indent.length;
    const itemEnd = findBlockEnd(lines, end + 1, isNested);
    const dedent = (line) => line.slice(Math.min(countIndent(line), marker.length));
    const content = [lines[end].slice(marker.length), ...lines.slice(end + 1, itemEnd).map(dedent)];
    const [first, ...rest] = renderBlocks(content, depth + 1);
    const lead = first?.matches("p") ? [...first.childNodes] : first;
    items.push(createElement("li", { value }, lead, rest));
    end = itemEnd;
  }
  return end > start && [createElement(isNumbered ? "ol" : "ul", items), end];
}

function splitTableRow(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** A row keeps any cells beyond those of the header, so that no text is hidden. */
function parseTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const delimiters = splitTableRow(lines[start + 1]);
  if (!delimiters.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const renderRow = (line, tag) =>
    createElement(
      "tr",
      splitTableRow(line).map((cell, index) => {
        const alignment = /^-+:$/.test(delimiters[index]) ? ".number" : "";
        return createElement(`${tag}${alignment}`, renderInlineMarkup(cell));
      }),
    );
  const end = findBlockEnd(lines, start + 2, (line) => line.includes("|"));
  const rows = lines.slice(start + 2, end).map((line) => renderRow(line, "td"));
  const head = createElement("thead", renderRow(lines[start], "th"));
  const table = createElement("table", head, createElement("tbody", rows));
  return [createElement("div.scrolls", table), end];
}

const BLOCK_PARSERS = [parseCodeBlock, parseSingleLineBlock, parseBlockQuote, parseList, parseTable];

function parseBlock(lines, start, depth) {
  for (const parse of depth < MAX_BLOCK_DEPTH ? BLOCK_PARSERS : []) {
    const block = parse(lines, start, depth);
    if (block) return block;
  }
  return null;
}

/** Consecutive lines that begin no other block are a paragraph. */
function renderBlocks(lines, depth) {
  const elements = [];
  for (let start = 0; start < lines.length; ) {
    let block = null;
    const end = findBlockEnd(lines, start, (_, index) => !(block = parseBlock(lines, index, depth)));
    if (end > start)
      elements.push(createElement("p", renderInlineMarkup(lines.slice(start, end).join("\n"))));
    if (block?.[0]) elements.push(block[0]);
    start = block?.[1] ?? end;
  }
  return elements;
}

function renderMarkdown(text) {
  // A search match may span markup, and can only be highlighted within one text node.
  if (textDisplay.isRaw || matchesSearch(text)) return text;
  return renderBlocks(text.split(/\r?\n/), 0);
}

/** Decode the escape sequences in `text` if it is JSON, and otherwise return it unchanged. */
function unescapeJson(text) {
  if (!text.includes("\\")) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  return text.replace(/\\(?:u.{4}|.)/g, (sequence) => JSON.parse(`"${sequence}"`));
}

function renderJson(text) {
  return renderCollapsibleText("pre", textDisplay.isRaw ? text : unescapeJson(text));
}
