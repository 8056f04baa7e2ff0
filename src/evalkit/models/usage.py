"""The tokens and charges that a response reports, in each protocol."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from evalkit._utils.records import frozen
from evalkit.core.replies import Usage
from evalkit.models.prices import Tokens

_MAX_COUNT = 10**12
_MAX_PATH_LENGTH = 100
# Hosted tools that are billed for each call or session. A search's price depends on the model.
_CHARGED_ITEMS = ("code_interpreter_call", "file_search_call", "image_generation_call")
_MODEL_ITERATIONS = ("message", "fallback_message")


@frozen
class ReportedUsage:
    """Every billed token of one response. A count that the server did not give is `None`.

    `details` has the breakdown that prices depend on. Its `input` and `output` are ignored.
    """

    input_tokens: int | None
    output_tokens: int | None
    details: Tokens
    cost: float | None = None

    def to_usage(self, compute_cost: Callable[[Tokens], float | None]) -> Usage | None:
        """Return the counts, with the server's cost or else that of `compute_cost`."""
        input_tokens, output_tokens, cost = self.input_tokens, self.output_tokens, self.cost
        # No prompt is empty: servers that do not count fill in zeros.
        if input_tokens == 0:
            input_tokens, output_tokens = None, output_tokens or None
        if input_tokens is None and output_tokens is None and cost is None:
            return None
        if cost is None and input_tokens is not None and output_tokens is not None:
            tokens = attrs.evolve(self.details, input=input_tokens, output=output_tokens)
            cost = compute_cost(tokens)
        return Usage(input_tokens, output_tokens, cost)


def read_chat_usage(body: Mapping[str, Any]) -> ReportedUsage:
    usage = body.get("usage")
    details = _read_openai_details(body, "prompt_tokens_details")
    has_audio = _sum_counts(
        usage, "prompt_tokens_details.audio_tokens", "completion_tokens_details.audio_tokens"
    )
    if has_audio or _get_field(body["choices"][0], "message.executed_tools"):
        details = attrs.evolve(details, has_other_charges=True)
    return _read_openai_totals(usage, "prompt_tokens", "completion_tokens", details)


def read_responses_usage(body: Mapping[str, Any]) -> ReportedUsage:
    details = _read_openai_details(body, "input_tokens_details")
    output = body["output"]
    search_count = _get_count(body, "tool_usage.web_search.num_requests")
    if search_count is None:
        search_count = sum(
            item["type"] == "web_search_call"
            and _get_field(item, "action.type") in (None, "search")
            for item in output
        )
    has_charged_item = any(
        item["type"] in _CHARGED_ITEMS or _get_field(item, "environment.container_id")
        for item in output
    )
    details = attrs.evolve(
        details,
        web_searches=search_count,
        has_other_charges=details.has_other_charges or has_charged_item,
    )
    totals = _read_openai_totals(body.get("usage"), "input_tokens", "output_tokens", details)
    image_usage = _get_field(body, "tool_usage.image_gen")
    return attrs.evolve(
        totals,
        input_tokens=_add(totals.input_tokens, _sum_counts(image_usage, "input_tokens")),
        output_tokens=_add(totals.output_tokens, _sum_counts(image_usage, "output_tokens")),
    )


def read_anthropic_usage(usage: object) -> ReportedUsage:
    iterations = _get_field(usage, "iterations") or ()

    def count_billed(path: str) -> int:
        # The top level leaves out compaction, advisors, and an attempt that a fallback replaced.
        counts = [(it["type"] in _MODEL_ITERATIONS, _sum_counts(it, path)) for it in iterations]
        sampled = sum(count for is_model, count in counts if is_model)
        additional = sum(count for is_model, count in counts if not is_model)
        return max(_sum_counts(usage, path), sampled) + additional

    cache_read = count_billed("cache_read_input_tokens")
    cache_write = count_billed("cache_creation_input_tokens")
    details = Tokens(
        0,
        0,
        cache_read,
        cache_write,
        count_billed("cache_creation.ephemeral_1h_input_tokens"),
        _sum_counts(usage, "server_tool_use.web_search_requests"),
        {name: _get_field(usage, name) for name in ("service_tier", "speed", "inference_geo")},
        has_other_charges=any(it["type"] not in ("message", "compaction") for it in iterations),
    )
    input_tokens = count_billed("input_tokens") + cache_read + cache_write
    return ReportedUsage(
        None if _get_count(usage, "input_tokens") is None else input_tokens,
        None if _get_count(usage, "output_tokens") is None else count_billed("output_tokens"),
        details,
        _read_cost(usage),
    )


def _read_openai_details(body: Mapping[str, Any], field: str) -> Tokens:
    """Read the breakdown under the names of OpenAI, DeepSeek, Mistral, Moonshot and LiteLLM."""
    usage = body.get("usage")
    counts = _flatten_counts(usage)

    def get_maximum(*paths: str) -> int:
        return max([counts.get(path, 0) for path in paths])

    return Tokens(
        0,
        0,
        cache_read=get_maximum(
            f"{field}.cached_tokens",
            "prompt_cache_hit_tokens",
            "num_cached_tokens",
            "cached_tokens",
            "cache_read_input_tokens",
        ),
        cache_write=get_maximum(
            f"{field}.cache_write_tokens",
            f"{field}.cache_creation_tokens",
            f"{field}.cache_creation_input_tokens",
            "cache_creation_input_tokens",
        ),
        cache_write_1h=get_maximum(
            f"{field}.cache_creation_token_details.ephemeral_1h_input_tokens",
            "cache_creation.ephemeral_1h_input_tokens",
        ),
        web_searches=get_maximum("server_tool_use.web_search_requests"),
        rates={"service_tier": body.get("service_tier") or _get_field(usage, "service_tier")},
        has_other_charges=get_maximum(f"{field}.cache_write_tokens_details.ttl_12h_tokens") > 0,
    )


def _read_openai_totals(
    usage: object, input_field: str, output_field: str, details: Tokens
) -> ReportedUsage:
    input_tokens, output_tokens = _get_count(usage, input_field), _get_count(usage, output_field)
    # A subtotal that exceeds its total was counted separately, so it is added.
    if input_tokens is not None and details.cache_read + details.cache_write > input_tokens:
        input_tokens += details.cache_read + details.cache_write
    reasoning_tokens = _sum_counts(usage, f"{output_field}_details.reasoning_tokens")
    if output_tokens is not None and reasoning_tokens > output_tokens:
        output_tokens += reasoning_tokens
    # Gemini and xAI count reasoning only in the total, and bill it as output.
    if input_tokens and (remainder := _sum_counts(usage, "total_tokens") - input_tokens) > 0:
        output_tokens = max(output_tokens or 0, remainder)
    return ReportedUsage(input_tokens, output_tokens, details, _read_cost(usage))


def _read_cost(usage: object) -> float | None:
    """Return OpenRouter's cost in dollars, plus the upstream cost if the user has their own key."""
    parts = [_get_field(usage, "cost")]
    if _get_field(usage, "is_byok"):
        parts.append(_get_field(usage, "cost_details.upstream_inference_cost"))
    is_known = all(type(part) in (int, float) and 0 <= part < _MAX_COUNT for part in parts)
    return math.fsum(parts) if is_known else None


def _flatten_counts(value: object, prefix: str = "") -> dict[str, int]:
    """Return every count in `value`, keyed by its dotted path."""
    counts = {}
    if isinstance(value, dict) and len(prefix) < _MAX_PATH_LENGTH:
        for key, item in value.items():
            if type(item) is int and 0 <= item < _MAX_COUNT:
                counts[prefix + key] = item
            elif isinstance(item, dict):
                counts |= _flatten_counts(item, f"{prefix}{key}.")
    return counts


def _get_field(value: object, path: str) -> Any:
    for key in path.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _get_count(value: object, path: str) -> int | None:
    """Return the count at the dotted `path`, or `None` if it is missing or is no count."""
    count = _get_field(value, path)
    return count if type(count) is int and 0 <= count < _MAX_COUNT else None


def _sum_counts(value: object, *paths: str) -> int:
    return sum([_get_count(value, path) or 0 for path in paths])


def _add(count: int | None, increment: int) -> int | None:
    return None if count is None else count + increment
