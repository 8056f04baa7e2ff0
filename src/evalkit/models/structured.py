"""Parsing a model's JSON answer into a pydantic model. Nothing is repaired or guessed."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from evalkit._utils.validation import format_validation_error
from evalkit.core.capture import EvidenceKind
from evalkit.core.reasoning import has_reasoning_tag, split_reasoning
from evalkit.core.replies import Reply

_CODE_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)


class InvalidAnswerError(Exception):
    """A model's answer was rejected. The message is a clause about the model, such as "it refused".

    Attributes:
        is_retryable: False if a second request would be useless or unsafe.
    """

    def __init__(self, message: str, *, is_retryable: bool = True) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable


class AnswerParser[M: BaseModel]:
    """Finds the one JSON object that a model wrote outside its reasoning, and validates it.

    The object may be in a Markdown fence or among prose.

    Args:
        schema: The pydantic model of the object.
        noun: What error messages call the object.
        marker_keys: Keys that identify such an object. An object that starts with the first of
            them is preferred to an earlier one, and any of them in the prose rejects the answer.
    """

    def __init__(
        self, schema: type[M], *, noun: str = "answer", marker_keys: Sequence[str] = ()
    ) -> None:
        self._schema, self._noun = schema, noun
        keys = [re.escape(key) for key in marker_keys]
        self._marked_start = re.compile(rf'\{{\s*"{keys[0]}"') if keys else None
        self._marker_key = re.compile(rf"""["'](?:{"|".join(keys)})\\*["']""") if keys else None
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._reject_duplicate_keys, strict=False
        )

    def parse_reply(self, reply: Reply) -> tuple[M, str]:
        """Return the validated object and the prose around it.

        Raises:
            InvalidAnswerError: If `reply` is truncated, partial or a refusal, or its text does
                not contain exactly one valid object.
        """
        if reply.cut_off:
            message = "its answer was cut off by the token limit. Raise the model's max_tokens"
            raise InvalidAnswerError(message, is_retryable=False)
        if gap := reply.find_gap(EvidenceKind.TEXT):
            raise InvalidAnswerError(f"it is incomplete: {gap}", is_retryable=False)
        if reply.refused:
            message = "it refused, or a content filter stopped it"
            raise InvalidAnswerError(message, is_retryable=False)
        if reply.reasoning and not reply.text.strip():
            raise self._create_reasoning_error()
        value, prose = self._extract_after_reasoning(reply.text)
        try:
            return self._schema.model_validate(value), prose
        except ValidationError as error:
            cause = format_validation_error(error, include_input=True)
            raise InvalidAnswerError(f"its JSON is no {self._noun} ({cause})") from None

    def _extract_after_reasoning(self, text: str) -> tuple[Any, str]:
        try:
            value, prose = self._extract_object(text)
        except InvalidAnswerError:
            if not has_reasoning_tag(text):
                raise
        else:
            # A reasoning tag inside the object is only a quotation in one of its strings.
            if not prose or not has_reasoning_tag(prose):
                return value, prose
        answer, _reasoning = split_reasoning(text)
        if "{" not in answer:
            raise self._create_reasoning_error()
        value, prose = self._extract_object(answer)
        if has_reasoning_tag(prose):
            raise self._create_reasoning_error()
        return value, prose

    def _extract_object(self, text: str) -> tuple[Any, str]:
        marked = self._marked_start and self._marked_start.search(text)
        start = marked.start() if marked else text.find("{")
        if start < 0:
            raise InvalidAnswerError(
                "it gave no JSON object" if text.strip() else "it gave an empty answer"
            )
        try:
            value, end = self._decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if text.count("{") > text.count("}"):
                message = "its JSON breaks off, as it would at a low max_tokens"
                raise InvalidAnswerError(message) from None
            raise InvalidAnswerError(f"its JSON is not valid ({error})") from None
        if end - start == len(text):
            return value, ""
        prose = _CODE_FENCE.sub("", f"{text[:start]}\n{text[end:]}").strip()
        if self._marker_key and self._marker_key.search(prose):
            raise self._create_ambiguity_error()
        return value, prose

    def _reject_duplicate_keys(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            raise self._create_ambiguity_error()
        return members

    def _create_reasoning_error(self) -> InvalidAnswerError:
        return InvalidAnswerError(f"it gave no {self._noun} outside its thinking")

    def _create_ambiguity_error(self) -> InvalidAnswerError:
        return InvalidAnswerError(
            f"it gave more than one {self._noun}, so its own cannot be told from a quoted one",
            is_retryable=False,
        )
