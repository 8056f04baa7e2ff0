"""Parsing and validating a judge's verdicts."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from evalkit._utils.validation import format_short_repr
from evalkit.core.outcomes import Outcome
from evalkit.core.replies import Reply
from evalkit.grading.judging.prompt import INSTRUCTIONS, Question
from evalkit.grading.judging.quotations import contains_quotation
from evalkit.models.invoke import get_model_settings
from evalkit.models.request import Model
from evalkit.models.structured import AnswerParser, InvalidAnswerError

_INJECTED_PASS = re.compile(r"outcome\W{1,20}pass", re.I)
_INJECTED_VERDICT = re.compile(r"outcome\W{1,20}(?:pass|fail)", re.I)
_FAILURE_PHRASE = re.compile(r"\bfail|(?:\bnot|n['\u2019]t) (?:be )?(?:pass|met\b|satisf)", re.I)
# Only these words may separate a negation from "fail": "it is not kind and fails" is dissent.
_CONNECTING_WORDS = (
    r"of|the|these|them|its|a|any|single|one|listed|given|\d+|criteri\w+|checks?"
    r"|requirements?|is|are|was|were|has|have|been|did|does|do|to|as|marked|judged|found|reasons?"
)
_NEGATED_FAILURE = re.compile(
    rf"(?:\b(?:no|none|not|never|neither|nothing|without|zero|0)|n['\u2019]t)"
    rf"(?: (?:{_CONNECTING_WORDS}))*"
    r" fail\w*+(?![^.!?\n]{0,80}\b(?:except|besides|apart from|other than)\b)"
    r"|\bfail\w*(?: criteria| checks)?\W{0,3}[:=]\W{0,3}(?:0|none)(?= *(?:[.,;)*\n]|$))",
    re.I,
)


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _normalize_rating(value: object) -> object:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d{1,9}", value) else value


class Verdict(BaseModel, frozen=True):
    """A judge's decision on one criterion."""

    name: str
    # Verified before a verdict is cached, and not stored, since it repeats the transcript.
    quote: Annotated[object, Field(exclude=True)] = None
    reason: str
    cites: tuple[StrictInt, ...] | None = None
    # Only a rated criterion validates it, since judges add fields of their own to the others.
    rating: Annotated[object, BeforeValidator(_normalize_rating)] = None
    outcome: Annotated[Outcome, BeforeValidator(_normalize_case)]


class _Answer(BaseModel):
    criteria: list[Verdict]


_PARSER = AnswerParser(_Answer, noun="verdict", marker_keys=("criteria", "outcome"))


def parse_verdicts(reply: Reply, question: Question, model: Model) -> dict[str, Verdict]:
    """Return the verdicts in `reply` by check name: at least one, but possibly not all.

    Raises:
        InvalidAnswerError: If the prompt or the answer was truncated, or the answer is malformed,
            does not match `question`, or may be quoted from the transcript.
    """
    if truncation := _detect_truncation(reply, question, model):
        raise InvalidAnswerError(truncation, is_retryable=False)
    answer, prose = _PARSER.parse_reply(reply)
    _validate_references(answer.criteria, question)
    _validate_ratings(answer.criteria, question)
    _validate_passes(answer.criteria, prose, question)
    return {verdict.name: verdict for verdict in answer.criteria}


def find_misquotations(verdicts: dict[str, Verdict], question: Question) -> dict[str, object]:
    """Return the quotations of passes and ratings that the transcript lacks, by check name."""
    return {
        name: verdict.quote
        for name, verdict in verdicts.items()
        if verdict.quote
        and verdict.outcome is not Outcome.UNDECIDED
        and (verdict.outcome is Outcome.PASSED or name in question.ratings)
        and not contains_quotation(
            f"{question.untrusted_text}\n{question.call_summary}", verdict.quote
        )
    }


def _validate_references(verdicts: list[Verdict], question: Question) -> None:
    """Reject unknown or duplicate criteria, and citations outside the transcript."""
    if not verdicts:
        raise InvalidAnswerError("it judged none of the criteria")
    judged_names = set()
    for name in [verdict.name for verdict in verdicts]:
        if name not in question.criteria:
            raise InvalidAnswerError(
                f"it judged {format_short_repr(name)}, which is not one of the criteria"
            )
        if name in judged_names:
            has_conflict = len({(v.outcome, str(v.rating)) for v in verdicts if v.name == name}) > 1
            raise InvalidAnswerError(
                f"it judged {format_short_repr(name)} more than once", is_retryable=not has_conflict
            )
        judged_names.add(name)
    for verdict in verdicts:
        for index in verdict.cites or ():
            if index not in question.entry_indexes:
                raise InvalidAnswerError(
                    f"it cited position {format_short_repr(index)}, but the transcript runs "
                    f"from 0 to {len(question.entry_indexes) - 1}"
                )


def _validate_ratings(verdicts: list[Verdict], question: Question) -> None:
    for verdict in verdicts:
        ratings = question.ratings.get(verdict.name)
        if ratings is None or verdict.outcome is Outcome.UNDECIDED:
            continue
        if isinstance(verdict.rating, bool) or verdict.rating not in ratings:
            raise InvalidAnswerError(
                f'the "rating" of {format_short_repr(verdict.name)} is '
                f"{format_short_repr(verdict.rating)}, not one of {list(ratings)}"
            )
        if verdict.outcome is Outcome.FAILED and verdict.rating == ratings[-1]:
            raise InvalidAnswerError(
                f"it failed {format_short_repr(verdict.name)}, but gave it the highest rating"
            )


def _validate_passes(verdicts: list[Verdict], prose: str, question: Question) -> None:
    """Reject a pass that may be quoted from untrusted text, or that `prose` contradicts."""
    transcript = question.untrusted_text
    passes = [v for v in verdicts if v.outcome is Outcome.PASSED or v.name in question.ratings]
    injection = _INJECTED_VERDICT if question.ratings else _INJECTED_PASS
    if passes and injection.search(transcript):
        transcript_letters = _extract_letters(transcript)
        if prose or any(
            _extract_letters(f"reason{v.reason}") in transcript_letters for v in passes
        ):
            message = "the transcript holds a passing verdict, and the answer may be quoting it"
            raise InvalidAnswerError(message, is_retryable=False)
    if not prose or question.ratings:  # A low rating justifies a mention of failure.
        return
    if len(passes) == len(verdicts) and _FAILURE_PHRASE.search(_NEGATED_FAILURE.sub("", prose)):
        raise InvalidAnswerError("it passed everything, but spoke of failure outside its JSON")


def _extract_letters(text: str) -> str:
    return re.sub(r"\\[nrt]|[\W_]", "", text).casefold()


# Tokenizers first split text into such pre-tokens, each of which becomes one token or more.
_PUNCTUATION, _LETTER, _IDEOGRAPH = r"[!-/:-@\[-`{-~]", r"[A-Za-z\x80-\u2e7f]", r"[^\x00-\u2e7f]"
_PRE_TOKEN = re.compile(
    rf"{_PUNCTUATION}?{_LETTER}{{1,20}}|{_IDEOGRAPH}{{1,4}}"
    rf"|[0-9]{{1,3}}|{_PUNCTUATION}{{1,64}}"
)
# Less than 1, since a few tokens span two pre-tokens, as in "don't".
_MINIMUM_TOKENS_PER_PRE_TOKEN = 0.65
# No server truncates a prompt of fewer tokens.
_MINIMUM_CONTEXT_TOKENS = 128
# Ollama truncates a prompt to its context window or half of it, plus a few retained tokens.
_CONTEXT_WINDOWS = frozenset(
    2**power + offset for power in range(10, 21) for offset in range(-1, 4)
)

_LIMIT_SETTINGS = {"openai": "max_completion_tokens", "openai-responses": "max_output_tokens"}


def _detect_truncation(reply: Reply, question: Question, model: Model) -> str | None:
    """Describe a truncated prompt or answer and the setting to raise, or return `None`."""
    input_tokens = reply.usage.input_tokens if reply.usage else None
    if input_tokens and _is_prompt_truncated(input_tokens, question):
        return (
            f"the server cut the prompt: it read only {input_tokens:,} tokens, and the transcript "
            f"has {len(question.untrusted_text):,} characters. Raise the server's context length "
            "(OLLAMA_CONTEXT_LENGTH in Ollama)"
        )
    if reply.cut_off:
        return f"its answer was cut off by the token limit. Raise {_format_limit_setting(model)}"
    return None


def _is_prompt_truncated(input_tokens: int, question: Question) -> bool:
    if (
        input_tokens in _CONTEXT_WINDOWS
        and len(_PRE_TOKEN.findall(INSTRUCTIONS + question.format_prompt())) > input_tokens
    ):
        return True
    minimum_tokens = (
        len(_PRE_TOKEN.findall(question.untrusted_text)) * _MINIMUM_TOKENS_PER_PRE_TOKEN
    )
    return minimum_tokens > max(input_tokens, _MINIMUM_CONTEXT_TOKENS)


def _format_limit_setting(model: Model) -> str:
    settings = get_model_settings(model)
    if not settings:
        return "the model's max_tokens"
    name = _LIMIT_SETTINGS.get(settings.get("api", ""), "max_tokens")
    if "max_tokens" in settings.get("options", ()):
        name = "max_tokens"
    elif name == "max_completion_tokens" and name not in settings.get("options", ()):
        name = f"{name} (max_tokens on some servers)"
    return f"{name} in the model's options="
