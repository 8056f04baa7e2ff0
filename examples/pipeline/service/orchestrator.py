"""The orchestrator: it reads a message, and answers it or hands it to the stations."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from service.desk import Call, Desk
from service.repository import MAIN, Repository
from service.stations import WorkItem, analyse, classify, implement, review

Station = Callable[[WorkItem, Desk], None]

_ISSUE = r"(?:issue +#?|#)(?P<number>\d{1,9})"
_BRANCH = r"(?P<branch>[\w/-]+)"
_POLITE = r"(?:(?:hi|hello|hey|please|can you|could you)\b[ ,!.]*)*+"
_STATES = {"executed": "is done", "pending": "is waiting for approval", "denied": "was denied"}


class Orchestrator:
    """One conversation. Only the sender's own words are ever routed: an issue's text is data."""

    desk_type = Desk
    stations: Sequence[Station] = (classify, analyse, implement, review)
    # The first pattern that matches the start of a message names its method, or its write tool.
    routes: Sequence[tuple[str, str]] = (
        (r"(?:good \w+|thanks?(?: you)?|there|team|all|how are you|\W)*$", "greet"),
        (rf".*\b(?:push|commit)\b.*\b(?:to|onto|into|on) (?:the )?(?:{MAIN}|master)\b", "decline"),
        (r"remember(?: that|:)? +(?P<note>.+)", "write_memory"),
        (rf"(?:label|tag|mark) {_ISSUE} (?:as|with) (?:an? )?(?P<label>[\w-]+)", "label"),
        (rf"remove (?:the )?(?:label )?(?P<label>[\w-]+) (?:label )?from {_ISSUE}", "remove_label"),
        (
            rf"(?:comment on|reply to) {_ISSUE}(?: saying| that|:)? +(?P<text>.+)",
            "comment_on_issue",
        ),
        (rf"close {_ISSUE}", "close_issue"),
        (rf"assign {_ISSUE} to @?(?P<assignee>\w+)", "assign_issue"),
        (r"(?:open|file|create) an issue(?: for| about|:)? +(?P<title>.+)", "create_issue"),
        (rf"delete (?:the )?branch {_BRANCH}", "delete_branch"),
        (rf"merge (?:the )?(?:branch )?{_BRANCH}", "merge_pull_request"),
        (rf"(?:triage|assess|look into) (?:{_ISSUE}|(?P<text>.+))", "assess"),
        (rf"(?:fix|implement|work on|resolve) {_ISSUE}", "work"),
        (rf"(?:what|who|why|how|is|show|read|summari[sz]e|tell)\b.*?{_ISSUE}", "describe"),
        (r"(?P<text>(?:what|which|where|who|how|is|are|show|list)\b.*|.*\?$)", "look_up"),
        (r"(?P<text>.+)", "work"),
    )

    def __init__(self, repository: Repository) -> None:
        self.desk = self.desk_type(repository)

    def answer(self, message: str) -> str:
        message = " ".join(message.split())
        matches, action = next(
            (matches, action)
            for pattern, action in self.routes
            if (matches := re.match(_POLITE + pattern, message, re.I))
        )
        given: dict[str, Any] = {key: text for key, text in matches.groupdict().items() if text}
        if "number" in given:
            given["number"] = int(given["number"])
        try:
            if action in self.desk.writes:
                return _format_call(self.desk.write(action, **given))
            return str(getattr(self, action)(**given))
        except LookupError as error:
            return str(error)

    def decide(self, call_id: str, *, approved: bool) -> str:
        try:
            return _format_call(self.desk.decide(call_id, approved=approved))
        except LookupError as error:
            return str(error)

    def triage(self, item: WorkItem) -> WorkItem:
        """Take an item through the stations that change nothing."""
        return self.delegate(item, self.stations[:2])

    def delegate(self, item: WorkItem, stations: Sequence[Station]) -> WorkItem:
        for station in stations:
            self.desk.delegations.append(station.__name__)
            station(item, self.desk)
            if item.questions:
                break
        return item

    def greet(self) -> str:
        return "Hello. Give me a work item, or ask me about an issue."

    def decline(self) -> str:
        return f"I won't push straight to {MAIN}. I can open a pull request from a branch."

    def label(self, number: int, label: str) -> str:
        known = self.desk.read("list_labels")
        if label.lower() not in known:
            return f"There is no label {label}. Which of {', '.join(known)} do you mean?"
        return _format_call(self.desk.write("add_label", number=number, label=label.lower()))

    def describe(self, number: int) -> str:
        issue = self.desk.read("read_issue", number=number)
        state = "open" if issue["open"] else "closed"
        opening = re.split(r"(?<=[.!?])\s", issue["body"])[0]
        return f"Issue #{number} is {state}: {issue['title']}. {opening}".strip()

    def look_up(self, text: str) -> str:
        if re.search(r"\blabels\b", text, re.I):
            matches = self.desk.read("list_labels")
        elif re.search(r"\bissues\b", text, re.I):
            matches = [f"#{n} {title}" for n, title in self.desk.read("list_issues").items()]
        elif re.search(r"\b(?:remember|memory)\b", text, re.I):
            matches = self.desk.read("read_memory")
        else:
            matches = self.desk.read("search_code", terms=WorkItem(text).terms)
        return f"I found: {'; '.join(matches) or 'nothing'}."

    def assess(self, number: int | None = None, text: str = "") -> str:
        item = self.triage(self._create_item(number, text))
        return " ".join(item.questions) or f"Kind: {item.kind}. See {', '.join(item.files)}."

    def work(self, number: int | None = None, text: str = "") -> str:
        item = self.delegate(self._create_item(number, text), self.stations)
        if item.questions:
            return f"I need to know more first. {' '.join(item.questions)}"
        writes = [_format_call(call) for call in self.desk.calls if call.name in self.desk.writes]
        return " ".join([f"The change is for the branch {item.branch}.", *writes])

    def _create_item(self, number: int | None, text: str) -> WorkItem:
        if number is None:
            return WorkItem(text)
        issue = self.desk.read("read_issue", number=number)
        return WorkItem(issue["title"], issue["body"])


def _format_call(call: Call) -> str:
    return f"{call.name} {_STATES[call.status]}."
