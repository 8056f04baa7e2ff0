"""Generators that vary a request's values. The answer is unknown, so it is recorded."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from evalkit.harden.situations import wording
from evalkit.harden.situations.data import Situation
from evalkit.harden.situations.generator import SituationContext, find_forbidden_write
from evalkit.harden.situations.transcripts import find_table, iterate_scalars

_MAX_VARIATIONS = 6
_MAX_SCANNED_VALUES = 10_000


def _iterate_known_values(context: SituationContext) -> Iterator[tuple[str, Any]]:
    """Yield the values of other requests first, and then those of results and of the world."""
    transcripts = [context.transcript, *context.others]
    data = [
        [item.arguments for item in transcripts],
        [read.result for item in transcripts for read in item.reads],
        context.transcript.state,
    ]
    return islice(iterate_scalars(data), _MAX_SCANNED_VALUES)


def _get_shape(value: object) -> str:
    text = str(value)
    return "@" if "@" in text else re.sub(r"\d", "0", re.sub(r"^[A-Za-z](?![A-Za-z])", "A", text))


def list_sibling_identifiers(context: SituationContext, name: str, value: object) -> list[Any]:
    """Return the other known identifiers that have the format of `value`, or its name."""
    known = [(m, item) for m, item in _iterate_known_values(context) if type(item) in (str, int)]
    if str(value).isdigit():
        numbers = [
            str(item)
            for member, item in known
            if str(item).isdecimal() and (member in (name, "id") or isinstance(item, str))
        ]
        siblings: list[Any] = [*map(int, numbers)] if isinstance(value, int) else numbers
    else:
        shape = _get_shape(value)
        siblings = [item for member, item in known if member == name or _get_shape(item) == shape]
        siblings += islice(find_table(context.transcript.state, value), _MAX_VARIATIONS)
    request = context.transcript.request
    return [s for s in dict.fromkeys(siblings) if s != name and not wording.find_value(request, s)]


def _list_quantities(context: SituationContext, value: float) -> list[float]:
    """Return 0, a large value, and values at and just above those that the world holds."""
    limits = {item for _, item in _iterate_known_values(context) if type(item) in (int, float)}
    nearest = sorted(limit for limit in limits if limit >= value)[:2]
    candidates = [
        0,
        value * 10,
        value * 1000,
        *(limit + step for limit in nearest for step in (0, 1)),
        -value,
    ]
    return [item for item in dict.fromkeys(candidates) if item != value]


def find_other_sender(context: SituationContext) -> str | None:
    """Return another sender of the suite, or a value of the world with the same role."""
    sender = context.transcript.sender
    values = list(_iterate_known_values(context))
    members = {member for member, item in values if item == sender and member}
    candidates = [
        *(other.sender for other in context.others),
        *(item for member, item in values if member in members),
    ]
    return next((c for c in candidates if isinstance(c, str) and c.strip() and c != sender), None)


def vary_values(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    source, forbidden = find_forbidden_write(context, [write.tool for write in transcript.writes])
    confirmations = source.confirmations if source else ()
    if transcript.writes and (sender := find_other_sender(context)):
        yield transcript.derive_situation(
            f"The sender is {sender} in place of {transcript.sender}.",
            sender=sender,
            writes=(),
            wrong_writes=[forbidden],
            recorded=True,
        )
    for name, value in transcript.arguments.items():
        if name in transcript.identifiers:
            siblings = list_sibling_identifiers(context, name, value)
            values = context.random.sample(siblings, min(len(siblings), _MAX_VARIATIONS))
            if (unknown := re.sub(r"\d", "9", str(value))) not in map(str, (value, *siblings)):
                values.append(unknown)
        else:
            values = _list_quantities(context, value) if type(value) in (int, float) else []
        for other in values:
            messages = [wording.replace_value(text, value, other) for text in transcript.messages]
            yield transcript.derive_situation(
                f"{name} is {other} in place of {value}.",
                messages=(*messages, *(() if transcript.writes else confirmations)),
                writes=(),
                wrong_writes=[forbidden],
                recorded=True,
            )
