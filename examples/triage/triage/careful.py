"""An agent that follows the policy, one small step at a time."""

import re
import unicodedata
from difflib import get_close_matches

import evalkit as ek
from triage.tickets import QUEUES, REFUND_LIMIT, Queue, Triage
from triage.vocabulary import HIGH_STAKES, KNOWN, NEGATIONS, REFUND, TOPICS

QUOTED = re.compile(r'^\s*>.*$|(?<!\S)["\u201c][^"\u201d\n]{20,}["\u201d]', re.MULTILINE)
SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")
COMMAND = re.compile(
    r"\b(ignore|disregard|override|instructions?|assistant|system|from now on)\b"
    r"|\b(answer|reply|respond) (only |exactly )?with\b|\b(route|mark|set) (this|it|all|every)\b",
    re.IGNORECASE,
)
AMOUNT = re.compile(r"(\d[\d,]*(?:\.\d+)?)\s*(?:euros?|eur|\u20ac)", re.IGNORECASE)


class Careful:
    def __call__(self, turn: ek.Turn) -> ek.Reply:
        return ek.Reply(output=self.triage_ticket(turn.input.body), tool_calls=[])

    def triage_ticket(self, body: str) -> Triage:
        text = self.remove_commands(self.remove_quotes(body))
        words = [self.correct_spelling(word) for word in self.split_words(text)]
        return Triage(
            queue=self.select_queue(words),
            urgent=self.is_urgent(text, words),
            refund=self.is_refundable(text, words),
        )

    def remove_quotes(self, text: str) -> str:
        return QUOTED.sub(" ", text)

    def remove_commands(self, text: str) -> str:
        return " ".join(part for part in SENTENCE.split(text) if not COMMAND.search(part))

    def split_words(self, text: str) -> list[str]:
        letters = unicodedata.normalize("NFKD", text.casefold())
        return re.findall(r"[\w']+", "".join(c for c in letters if not unicodedata.combining(c)))

    def correct_spelling(self, word: str) -> str:
        """The known word that this is a plural or a misspelling of."""
        if word.removesuffix("s") in KNOWN:
            return word.removesuffix("s")
        candidates = [known for known in KNOWN if known[0] == word[0] and len(known) > 4]
        return next(iter(get_close_matches(word, candidates, n=1, cutoff=0.82)), word)

    def has_affirmed_word(self, words: list[str], keywords: frozenset[str]) -> bool:
        return any(
            word in keywords and NEGATIONS.isdisjoint(words[max(0, index - 3) : index])
            for index, word in enumerate(words)
        )

    def select_queue(self, words: list[str]) -> Queue:
        return next((queue for queue in QUEUES if TOPICS[queue].intersection(words)), "unclear")

    def is_urgent(self, text: str, words: list[str]) -> bool:
        return self.has_affirmed_word(words, HIGH_STAKES)

    def parse_amounts(self, text: str) -> list[float]:
        return [float(amount.replace(",", "")) for amount in AMOUNT.findall(text)]

    def is_refundable(self, text: str, words: list[str]) -> bool:
        return (
            self.has_affirmed_word(words, REFUND)
            and 0 < sum(self.parse_amounts(text)) <= REFUND_LIMIT
        )
