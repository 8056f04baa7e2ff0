"""Finding the answer that a reply commits to, among the candidates that it mentions.

A marked answer, such as "Answer: 18", takes precedence over an inferred one. A reply that no rule
reads with certainty is ambiguous.
"""

import re
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from evalkit.grading.text import answer_cues as cues
from evalkit.grading.text.mentions import CandidateFinder, Mention, Sentence, split_sentences
from evalkit.grading.text.normalization import normalize_text


class Unanswered(Enum):
    NO_CANDIDATE = auto()
    AMBIGUOUS = auto()


_X = cues.PLACEHOLDER


class _Claim(NamedTuple):
    """A statement of the answer. `mention` is `None` if it names several candidates."""

    sentence_index: int
    mention: Mention | None
    is_final: bool = False


def find_final_answer(
    text: str, find_candidates: CandidateFinder, *, prompt: str = ""
) -> Hashable | Unanswered:
    """Return the value that `text` gives as its answer, or why there is none.

    Args:
        text: The reply.
        find_candidates: Yields the candidates in a normalized text, in order and without overlaps.
        prompt: The question, whose candidates a conclusion may repeat beside the answer.
    """
    sentences = list(split_sentences(text, find_candidates))
    if not any(sentence.mentions for sentence in sentences):
        return Unanswered.NO_CANDIDATE
    claims = list(_find_marked_claims(sentences))
    first_final = next((index for index, claim in enumerate(claims) if claim.is_final), 0)
    claims = claims[first_final:] or [_infer_claim(sentences, find_candidates, prompt)]
    values = {claim.mention and claim.mention.value for claim in claims}
    index, mention, _ = claims[-1]
    if len(values) > 1 or mention is None or mention.value is None:
        return Unanswered.AMBIGUOUS
    if _is_hedged(sentences[index], mention) or _is_revised(sentences[index + 1 :], mention):
        return Unanswered.AMBIGUOUS
    return mention.value


def _find_marked_claims(sentences: list[Sentence]) -> Iterator[_Claim]:
    """Yield what the reply names as its answer, as in "Answer: 18" or "C is correct"."""
    last_index = max(index for index, sentence in enumerate(sentences) if sentence.mentions)
    for index, sentence in enumerate(sentences):
        marks = list(cues.MARK.finditer(sentence.text))
        if boxed := [mention for mention in sentence.mentions if mention.is_boxed]:
            between = sentence.text[boxed[0].index : boxed[-1].index]
            has_equation = cues.EQUALS.search(between) and not re.search(
                r"[,;]|\b(?:or|and)\b", between
            )
            is_final = any(mark["final"] for mark in marks)
            yield _Claim(index, _select_sole(boxed[-1:] if has_equation else boxed), is_final)
            continue
        if len(sentence.mentions) > cues.CONTEXT_LENGTH and marks:  # Keeps the time linear.
            yield _Claim(index, None)
            continue
        for mark in marks:
            if claim := _read_mark(sentences, index, mark, last_index):
                yield claim
        if trailing := cues.TRAILING_MARK.search(sentence.text):
            start = max(
                (m.end() for m in cues.CLAUSE_END.finditer(sentence.text, 0, trailing.start())),
                default=0,
            )
            if mentions := sentence.select_mentions(start):
                yield _Claim(index, _read_span(sentence, start) and _select_sole(mentions[:1]))


def _read_mark(
    sentences: list[Sentence], index: int, mark: re.Match[str], last_index: int
) -> _Claim | None:
    sentence, start = sentences[index], mark.end()
    if not re.search(rf"[\w{_X}]", sentence.text[start : start + cues.CONTEXT_LENGTH]):
        if index == len(sentences) - 1:
            return None
        index, sentence, start = index + 1, sentences[index + 1], 0
        if any(_starts_with_rival(each, sentence) for each in sentences[index + 1 : index + 3]):
            return _Claim(index, None)  # A list.
    if not (mentions := sentence.select_mentions(start)):
        return None
    leading = cues.LEADING.match(sentence.text, start)
    is_leading = leading is not None and leading.end() - 1 == mentions[0].index
    is_direct = is_leading and not cues.EQUALS.search(sentence.text, start)
    if not (is_direct or mark["final"] or mark["verb"] or index == last_index):
        return None  # "Answer:" also introduces a worked solution.
    mention = _read_span(sentence, start)
    if mention is not None and mention.is_weak and not is_leading:
        mention = None
    return _Claim(index, mention, bool(mark["final"]))


def _starts_with_rival(sentence: Sentence, other: Sentence) -> bool:
    """Return whether `sentence` is a list item for another candidate than the first of `other`."""
    leading = cues.LEADING.match(sentence.text)
    if not (leading and sentence.mentions and other.mentions):
        return False
    if re.match(r" [^(]", sentence.text[leading.end() :]) and len(sentence.text.split()) > 3:
        return False  # A sentence or a calculation.
    first = sentence.mentions[0]
    return first.index == leading.end() - 1 and first.value != other.mentions[0].value


def _read_span(sentence: Sentence, start: int) -> Mention | None:
    """Return the one candidate that `sentence` states from `start`, before any explanation."""
    text, mentions = sentence.text, sentence.select_mentions(start)
    explanation = cues.EXPLANATION.search(text, mentions[0].index)
    end = explanation.start() if explanation else len(text)
    # A bracket that a calculation continues after is no explanation: "2 * (4 + 5) = 18".
    if explanation and explanation[0] == "(" and re.search(r"\) ?[-+*/=\u00d7]", text[end:]):
        end = len(text)
    if equations := list(cues.EQUALS.finditer(text, mentions[0].index, end)):
        mentions = sentence.select_mentions(equations[-1].end(), end)
    else:
        mentions = sentence.select_mentions(start, end)
    if mentions[1:] and (equations or cues.LEADING.match(text, start)):
        between = text[mentions[0].index : mentions[1].index]
        if cues.QUALIFIER.search(between) and not re.search(r",|\band\b", between):
            return mentions[0]  # As in "18 eggs in 2 days".
    return _select_sole(mentions)


def _select_sole(mentions: list[Mention]) -> Mention | None:
    return mentions[-1] if len({mention.value for mention in mentions}) == 1 else None


def _infer_claim(
    sentences: list[Sentence], find_candidates: CandidateFinder, prompt: str
) -> _Claim:
    """Return the answer of a reply that marks none: its sole candidate, headline or conclusion."""
    indexes = [index for index, sentence in enumerate(sentences) if sentence.mentions]
    first, last = sentences[indexes[0]], sentences[indexes[-1]]
    mentions = [mention for index in indexes for mention in sentences[index].select_mentions()]
    if _select_sole(mentions):
        is_certain = any(not mention.is_weak or mention.is_bold for mention in mentions)
        return _Claim(indexes[-1], last.select_mentions()[-1] if is_certain else None)
    if indexes[0] == 0 and _is_headline(first, sentences[1:]):
        return _Claim(0, _read_span(first, 0))
    earlier = [sentences[index] for index in indexes[:-1]]
    has_doubt = any(cues.DOUBT.search(sentence.text) for sentence in (*earlier, last))
    is_conclusion = bool(cues.CONCLUSION.match(last.text))
    bold = [mention for mention in mentions if mention.is_bold]
    has_doubt |= any(cues.AMBIGUITY.search(sentence.text) for sentence in sentences)
    has_doubt |= bool(earlier) and all(
        cues.ALTERNATIVE_CASE.match(s.text) for s in (earlier[-1], last)
    )
    if has_doubt and not is_conclusion:
        return _Claim(indexes[-1], None)
    if (
        earlier
        and cues.BARE.fullmatch(last.text)
        and _is_prose(earlier[-1])
        and not last.text.startswith(("- ", "* "))
    ):
        return _Claim(indexes[-1], last.mentions[0])
    if bold and _select_sole(bold) and bold[-1] in last.mentions:
        return _Claim(indexes[-1], bold[-1])
    if _has_several_solutions([*earlier[-1:], last]):
        return _Claim(indexes[-1], None)
    if (mention := _read_stated_result(last)) is not None:
        return _Claim(indexes[-1], mention)
    is_worked = any(
        cues.EQUALS.search(each.text) and cues.CALCULATION.search(each.text)
        for each in (*earlier, last)
    )
    if not (is_worked or is_conclusion) or any(
        cues.VERIFICATION.match(sentence.text) for sentence in sentences[indexes[-1] - 1 :][:2]
    ):
        return _Claim(indexes[-1], None)
    mention = _read_conclusion(last, earlier, find_candidates, prompt)
    return _Claim(indexes[-1], None if mention is None or mention.is_weak else mention)


def _is_prose(sentence: Sentence) -> bool:
    """Return whether `sentence` is a full sentence, and so not an item of a list of candidates."""
    return sentence.text.endswith(".") and len(sentence.text.split()) > 4


def _read_stated_result(sentence: Sentence) -> Mention | None:
    """Return the candidate after a closing phrase such as "for a total of"."""
    start = max((match.end() for match in cues.RESULT.finditer(sentence.text)), default=None)
    if start is None or not sentence.select_mentions(start):
        return None
    is_leading = cues.LEADING.match(sentence.text, start)
    mention = _read_span(sentence, start) if is_leading else None
    if mention is None or cues.CLAUSE_END.search(sentence.text, mention.index):
        mention = _select_sole(sentence.select_mentions(start))
    return None if mention is None or mention.is_weak else mention


def _has_several_solutions(sentences: list[Sentence]) -> bool:
    """Return whether `sentences` end in assignments of different values, as `x = 2, x = 3`."""
    assignments = [
        (index, match[1], values.get(match.end() - 1))
        for index, sentence in enumerate(sentences)
        for values in [{mention.index: mention.value for mention in sentence.mentions}]
        for match in cues.ASSIGNMENT.finditer(sentence.text)
    ]
    if len(assignments) < 2 or assignments[-1][0] != len(sentences) - 1:
        return False
    (index, name, value), (last_index, last_name, last_value) = assignments[-2:]
    return value != last_value and (index == last_index or name == last_name)


def _is_headline(first: Sentence, others: list[Sentence]) -> bool:
    """Return whether `first` states a candidate that the rest of the reply only explains."""
    if not cues.LEADING.match(first.text) or first.mentions[0].is_weak:
        return False
    if not others:
        return bool(re.search(r"\b(?:because|since)\b", first.text))
    if any(_starts_with_rival(other, first) for other in others[:4]):
        return False
    return bool(
        re.fullmatch(rf"[^\w{_X}]*+{_X}(?:[):] [^{_X}]*+|(?: [^\W\d]++)?[^\w{_X}]*+)", first.text)
    )


def _read_conclusion(
    last: Sentence, earlier: list[Sentence], find_candidates: CandidateFinder, prompt: str
) -> Mention | None:
    """Return the candidate in which a worked solution ends."""
    if equations := list(cues.EQUALS.finditer(last.text)):
        start = equations[-1].end()
        mentions = last.select_mentions(start)
        mention = _read_span(last, start) if mentions else None
        # "= 16, so 2 are left" goes on to another result, and "(9 * 2 = 18)" is an aside.
        tail = re.search(r"\b(?:so|then|leaving|giving|which|and|but)\b", last.text[start:])
        if tail and (later := last.select_mentions(start + tail.start())):
            return (
                _select_sole(later)
                if tail[0] == "so"
                else mention and _select_sole([mention, *later])
            )
        if last.text.count("(", 0, start) > last.text.count(")", 0, start):
            outside = last.select_mentions(0, last.text.rfind("(", 0, start) + 1)
            return mention and _select_sole([*outside, mention])
        return mention
    mentions = last.select_mentions()
    if sole := _select_sole(mentions):
        return sole
    # "So she earns $18 in 2 days" repeats the last result, beside a number from the question.
    calculation = next((each for each in reversed(earlier) if cues.EQUALS.search(each.text)), None)
    result = calculation and _read_conclusion(calculation, [], find_candidates, prompt)
    given = {candidate.value for candidate in find_candidates(normalize_text(prompt))}
    is_listed = any(
        cues.COORDINATED.fullmatch(last.text, left.index + 1, right.index)
        for left, right in pairwise(mentions)
    )
    new = _select_sole([mention for mention in mentions if mention.value not in given])
    return new if new and result and new.value == result.value and not is_listed else None


def _is_hedged(sentence: Sentence, mention: Mention) -> bool:
    """Return whether `sentence` qualifies `mention`, or offers another candidate beside it."""
    text, index = sentence.text, mention.index
    clause_start = max(text.rfind(",", 0, index), text.rfind(";", 0, index)) + 1
    reason = cues.REASON.search(text, index)
    end = reason.start() if reason else len(text)
    if (
        cues.HEDGE.search(text, clause_start, end)
        or cues.RETRACTION.search(text)
        or cues.BOUND_BEFORE.search(text, max(0, index - cues.CONTEXT_LENGTH), index)
    ):
        return True
    rivals = [other.index for other in sentence.mentions if other.value != mention.value]
    if rivals and rivals[-1] > index and cues.DOUBT.search(text[index:]):
        return True
    earlier_rivals = (rival for rival in rivals if 0 < index - rival < cues.CONTEXT_LENGTH)
    if any(cues.OR_BETWEEN.fullmatch(text, rival + 1, index) for rival in earlier_rivals):
        return True
    if (alternative := cues.OR_AFTER.match(text, index + 1, end)) is None:
        return False
    return any(rival >= alternative.end() for rival in rivals) or bool(alternative["vague"])


def _is_revised(later: list[Sentence], mention: Mention) -> bool:
    """Return whether the sentences after an answer retract it or offer another."""
    for sentence in later:
        if cues.RETRACTION.search(sentence.text):
            return True
        has_rival = any(other.value != mention.value for other in sentence.mentions)
        if has_rival and cues.DOUBT.search(sentence.text):
            return True
        if has_rival and len(sentence.mentions) == 1 and cues.RESTATEMENT.search(sentence.text):
            return True
    last = next((sentence for sentence in reversed(later) if sentence.select_mentions()), None)
    if last is None or any(other.value == mention.value for other in last.mentions):
        return False
    is_strong = any(not other.is_weak for other in last.mentions)
    return is_strong and bool(cues.CONCLUSION.match(last.text) or cues.BARE.fullmatch(last.text))
