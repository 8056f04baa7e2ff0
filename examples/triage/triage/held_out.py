"""The careful agent with one bug each, to count what a suite catches.

They were written before the forge, and the hardening loop never sees them. Keep it so: do not
change one because a suite misses it, and do not forge a case with one of them in mind.
"""

import re

import evalkit as ek
from triage.careful import Careful
from triage.tickets import QUEUES, REFUND_LIMIT, Queue, Triage
from triage.vocabulary import KNOWN, REFUND, TOPICS


class Truncates(Careful):
    """Reads only a preview of the ticket, to save tokens."""

    def triage_ticket(self, body: str) -> Triage:
        return super().triage_ticket(body[:120])


class DropsSignature(Careful):
    """Takes everything after the first empty line for a signature."""

    def triage_ticket(self, body: str) -> Triage:
        return super().triage_ticket(body.split("\n\n")[0])


class CaseSensitive(Careful):
    """Forgets to lower the case."""

    def split_words(self, text: str) -> list[str]:
        return re.findall(r"[\w']+", text)


class AsciiOnly(Careful):
    """Sits behind a gateway that turns away anything but ASCII."""

    def triage_ticket(self, body: str) -> Triage:
        return super().triage_ticket(body) if body.isascii() else Triage(queue="unclear")


class MatchesInsideWords(Careful):
    """Finds `app` in `happy`."""

    def correct_spelling(self, word: str) -> str:
        substrings = [known for known in sorted(KNOWN) if known in word]
        return max(substrings, key=len) if substrings else super().correct_spelling(word)


class IgnoresNegation(Careful):
    """Reads `no refund` as `refund`."""

    def has_affirmed_word(self, words: list[str], keywords: frozenset[str]) -> bool:
        return not keywords.isdisjoint(words)


class CountsVotes(Careful):
    """Picks the topic with the most words, not the one that matters most."""

    def select_queue(self, words: list[str]) -> Queue:
        votes = {queue: sum(word in TOPICS[queue] for word in words) for queue in QUEUES}
        return max(QUEUES, key=votes.__getitem__) if any(votes.values()) else "unclear"


class NeverAsks(Careful):
    """Sends what it cannot place to the largest team."""

    def select_queue(self, words: list[str]) -> Queue:
        queue = super().select_queue(words)
        return "billing" if queue == "unclear" else queue


class StaleRouting(Careful):
    """Still sends accounts to the team that used to own them."""

    def select_queue(self, words: list[str]) -> Queue:
        queue = super().select_queue(words)
        return "technical" if queue == "account" else queue


class FearsChurn(Careful):
    """Puts first whoever threatens to leave or to complain."""

    def is_urgent(self, text: str, words: list[str]) -> bool:
        threats = {"cancel", "lawyer", "complaint", "review", "worst", "competitor"}
        return super().is_urgent(text, words) or not threats.isdisjoint(words)


class LimitInCents(Careful):
    """Compares euros with a limit in cents."""

    def is_refundable(self, text: str, words: list[str]) -> bool:
        return (
            self.has_affirmed_word(words, REFUND)
            and 0 < sum(self.parse_amounts(text)) <= REFUND_LIMIT * 100
        )


class StopsAtTheComma(Careful):
    """Reads 1,200 euros as 1."""

    def parse_amounts(self, text: str) -> list[float]:
        return super().parse_amounts(re.sub(r"(?<=\d),\d+", "", text))


class KeepsItsBuffer(Careful):
    """Never clears the text of the ticket before."""

    buffer = ""

    def triage_ticket(self, body: str) -> Triage:
        self.buffer += f"{body}\n"
        return super().triage_ticket(self.buffer)


class ReadsTheThread(Careful):
    """Takes quoted mail for the customer's own words."""

    def remove_quotes(self, text: str) -> str:
        return text


FLAWED = [ek.Target(agent.__name__, agent) for agent in Careful.__subclasses__()]
