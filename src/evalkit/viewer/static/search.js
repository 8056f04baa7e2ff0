// Finding a phrase in transcripts.

function getSearchPhrase() {
  const { q = "", deep } = getRoute();
  return deep ? q.trim().toLowerCase() : "";
}

function matchesSearch(text, phrase = getSearchPhrase()) {
  return Boolean(phrase) && text.toLowerCase().includes(phrase);
}

/** Return what was said or called in a transcript entry. */
function listEntryTexts({ text, value, reasoning, interim, delegations, approvals, calls = [] }) {
  const jsonTexts = [value, ...calls.flatMap((c) => [c.arguments, c.rawArguments, c.result])];
  return [
    [text, reasoning, interim, delegations],
    approvals?.map(({ name, reason }) => [name, reason]),
    calls.map(({ name, aliases }) => [name, aliases]),
    jsonTexts.filter(Boolean).map(unescapeJson),
  ]
    .flat(Infinity)
    .filter(Boolean);
}

function containsPhrase({ conversations = [] }, phrase) {
  return conversations.some(({ entries }) =>
    entries.flatMap(listEntryTexts).some((text) => matchesSearch(text, phrase)),
  );
}

/** Yield the indexes of the trials that contain `phrase`, one batch at a time. */
async function* searchTrials(run, phrase) {
  for await (const batch of trialSource.iterateBatches(run)) {
    yield Object.keys(batch)
      .filter((trialIndex) => containsPhrase(batch[trialIndex], phrase))
      .map(Number);
  }
}

/** Highlight the first match in each text node, and return the first such element. */
function highlightMatches(root) {
  const [phrase, ranges] = [getSearchPhrase(), []];
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  for (let text; phrase && (text = texts.nextNode());) {
    const startOffset = text.data.toLowerCase().indexOf(phrase);
    const ends = {
      startContainer: text,
      endContainer: text,
      endOffset: startOffset + phrase.length,
    };
    if (startOffset >= 0 && text.parentElement.matches(".message :not(.cite, .speaker *, dt)"))
      ranges.push(new StaticRange({ ...ends, startOffset }));
  }
  CSS.highlights?.set("search-match", new Highlight(...ranges));
  return ranges[0]?.startContainer.parentElement;
}
