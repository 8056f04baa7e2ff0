// Rendering of a trial's transcript.

const CALL_STATES = {
  executed: ["ran", "executed"],
  approved: ["ran", "executed after approval"],
  unapproved: ["failed", "executed without approval"],
  pending: ["pending", "parked for approval"],
  denied: ["denied", "denied"],
  uncertain: ["pending", "denied, but may have run"],
  failed: ["errored", "call failed"],
};

/** Return the selector suffix that outlines an element in the worst outcome of `citingChecks`. */
function getCitationClasses(citingChecks) {
  const worst = STATUSES_BY_SEVERITY.find((status) =>
    citingChecks.some((check) => check.outcome === status),
  );
  return worst ? `.cited.${worst}` : "";
}

function renderToolCall(call, callIndex, citingChecks) {
  const renderPart = (name, text) =>
    text && [createElement("dt", name), createElement("dd", renderJson(text))];
  return createElement(
    `div.call${getCitationClasses(citingChecks)}`,
    { "data-call": callIndex, tabindex: -1 },
    createElement(
      "div.row.spread",
      createElement("code", call.name),
      renderBadge(...CALL_STATES[call.state]),
    ),
    createElement(
      "dl",
      renderPart("aliases", call.aliases?.join(", ")),
      renderPart("input", call.arguments),
      renderPart("raw input", call.rawArguments),
      renderPart("result", call.result),
    ),
  );
}

function renderApproval({ name, approved, reason }) {
  const decision = approved ? renderBadge("approved", "approves") : renderBadge("denied", "denies");
  return createElement(
    "div.row",
    decision,
    createElement("code", name),
    reason && createElement("span", reason),
  );
}

function renderGap({ kind, reason }) {
  return renderCollapsibleText(
    "p.gap.signed.undecided",
    `partial ${kind.replace("_", " ")}: ${reason}`,
  );
}

function renderMessageBody(entry, citingChecks) {
  const listCallChecks = (callIndex) =>
    citingChecks.filter((check) =>
      check.cited_calls?.some((c) => c.entry_index === entry.at && c.call_index === callIndex),
    );
  const parts = [
    renderDisclosure("Reasoning", "p.prose", entry.reasoning),
    entry.approvals?.map(renderApproval),
    entry.interim?.map((text) => renderCollapsibleText("p.prose.muted", text)),
    entry.calls?.map((call, index) => renderToolCall(call, index, listCallChecks(index))),
    entry.delegations?.map((name) =>
      createElement("p.muted", "Delegates to ", createElement("code", name)),
    ),
    entry.text && renderCollapsibleText("div.prose.markdown", entry.text, renderMarkdown),
    entry.value && renderJson(entry.value),
    entry.attachments?.map(renderAttachment),
  ];
  const body = parts.some(Boolean)
    ? parts
    : createElement("p.muted", createElement("em", "says nothing"));
  return [body, entry.gaps?.map(renderGap)];
}

/** `citingChecks` are the checks that cite this message. */
function renderMessage(entry, citingChecks) {
  const notes = [
    entry.aside && !entry.agent && "not to the agent",
    entry.refused && "refused",
    entry.truncated && "cut off",
  ];
  const speaker = createElement(
    "div.speaker",
    createElement("strong", entry.sender),
    renderTags(notes),
    createElement("span.entry-index", joinParts([formatDuration(entry.seconds), `[${entry.at}]`])),
  );
  const cites = citingChecks.map((check) =>
    createElement(`p.cite.signed.${check.outcome}`, `cited by ${check.name}`),
  );
  const attributes = { "data-at": entry.at, tabindex: -1 };
  return createElement(
    `li.message.${entry.agent ? "agent" : "person"}${getCitationClasses(citingChecks)}`,
    attributes,
    speaker,
    renderMessageBody(entry, citingChecks),
    cites,
  );
}

function renderConversation({ kind, participants, entries }, title, checks) {
  // Every built-in check that passed cites the reply, which would bury the others.
  const notableChecks = checks.filter((check) => check.judged || check.outcome !== "passed");
  const citingChecks = (entry) =>
    notableChecks.filter((check) => check.cites?.includes(entry.at));
  const ungraded = entries.every((entry) => entry.setup);
  const notes = [
    kind !== "direct" && kind,
    kind === "group" && participants.join(", "),
    ungraded && "set-up, not graded",
    entries.some((entry) => entry.uncaptured && !entry.aside) && "tool calls not captured",
  ];
  return createElement(
    "section.conversation",
    createElement("h4", title, " ", createElement("span.about", joinParts(notes))),
    createElement(
      "ol",
      entries.map((entry) => renderMessage(entry, citingChecks(entry))),
    ),
  );
}

function renderConversations(run, { conversations = [], checks = [], redacted }) {
  if (!run.transcripts)
    return createElement("p.empty", "This report was made without transcripts.");
  const formatTitle = (index) =>
    conversations.length > 1 ? `Conversation ${index + 1}` : "Conversation";
  const columns = conversations.map((each, index) =>
    renderConversation(each, formatTitle(index), checks),
  );
  return [
    createElement("div.conversations", columns),
    redacted &&
      createElement(
        "p.muted",
        "A secret was removed from this transcript, or part of an output could not be stored.",
      ),
  ];
}
