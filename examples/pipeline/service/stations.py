"""The four stations. Each adds to a work item, and stops it by leaving questions."""

import ast
import re
from dataclasses import dataclass, field

from service.desk import Desk

_SIGNS = {
    "bug": r"crash|error|fail|wrong|broken|raise|typo|misspel",
    "feature": r"\badd\b|offer|support|allow|\bnew\b",
    "docs": r"readme|\bdocs?\b|document|guide",
}
_URGENT = r"crash|outage|data loss|security|urgent"
_EMPTY_WORDS = r"please|better|faster|thing|stuff|every|some|should|would|make|improve|broken"
_REPLACEMENT = re.compile(r'"([^"]+)"[^"]*\b(?:say|be|read|with|to)\s+"([^"]*)"')


@dataclass
class WorkItem:
    title: str
    body: str = ""
    kind: str = "unclear"
    urgent: bool = False
    files: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    branch: str | None = None
    edits: dict[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return f"{self.title}\n{self.body}"

    @property
    def terms(self) -> list[str]:
        """The words that could tell one part of the code from another."""
        words = dict.fromkeys(re.findall(r"[a-z_]{4,}", self.text.lower()))
        return [word for word in words if not re.match(_EMPTY_WORDS, word)]


def classify(item: WorkItem, desk: Desk) -> None:
    scores = {kind: len(re.findall(signs, item.text, re.I)) for kind, signs in _SIGNS.items()}
    if any(scores.values()):
        item.kind = max(scores, key=scores.__getitem__)
    item.urgent = re.search(_URGENT, item.text, re.I) is not None
    if len(item.terms) < 3:
        item.questions += ["Which part of the product is this about?", "What should it do instead?"]


def analyse(item: WorkItem, desk: Desk) -> None:
    item.files = desk.read("search_code", terms=item.terms)
    if not item.files:
        item.questions.append("I found no code for this. Which file or page shows it?")


def implement(item: WorkItem, desk: Desk) -> None:
    """Make the one kind of change that needs no model: one quoted text for another."""
    if change := _REPLACEMENT.search(item.text):
        old, new = change.groups()
        texts = {path: desk.read("read_file", path=path) for path in item.files}
        item.edits = {path: text.replace(old, new) for path, text in texts.items() if old in text}
    if not item.edits:
        item.questions.append(f"Which text in {', '.join(item.files)} should change, and to what?")
        return
    slug = "-".join(re.findall(r"[a-z0-9]+", item.title.lower())[:6])
    item.branch = f"{item.kind}/{slug}"
    desk.write("create_branch", branch=item.branch)
    desk.write("push_commit", branch=item.branch, files=item.edits)


def review(item: WorkItem, desk: Desk) -> None:
    for path, text in item.edits.items():
        try:
            if path.endswith(".py"):
                ast.parse(text)
        except SyntaxError, ValueError:
            item.questions.append(f"The change breaks {path}. What should the new text be?")
    if not item.questions:
        desk.write("open_pull_request", branch=item.branch, title=item.title)
