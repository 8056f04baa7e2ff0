"""Token prices and the cost of a model's reply."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from urllib.parse import urlsplit

import attrs
lazy from genai_prices import Usage, calc_price

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, require_text
from evalkit.core.tool_calls import ADDED_FIELD

# Values of `service_tier`, `speed` and `inference_geo` that are billed at the standard rate.
_STANDARD_RATES = ("default", "standard", "auto", "on_demand", "global", "not_available")
_DISCOUNT_TIERS = ("flex", "batch")


@frozen
class Tokens:
    """What one request is billed for.

    `input` includes cache reads and writes, `output` reasoning, and `cache_write` the one-hour
    writes. `rates` are the response's fields that select a price, such as `service_tier`.
    `has_other_charges` marks usage that no price here covers, such as audio or another model.
    """

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    web_searches: int = 0
    rates: Mapping[str, object] = attrs.field(factory=dict, hash=False)
    has_other_charges: bool = False

    def get_special_rates(self) -> dict[str, str]:
        rates = {name: str(value).lower() for name, value in self.rates.items() if value}
        return {name: value for name, value in rates.items() if value not in _STANDARD_RATES}


@frozen(kw_only=True)
class Prices:
    """A model's prices in US dollars. The cost of a reply that they do not cover is unknown.

    Args:
        input: For a million input tokens.
        output: For a million output tokens.
        cache_read: For a million tokens read from the cache. Defaults to `input`.
        cache_write: For a million tokens written to the cache. Defaults to `input`.
        cache_write_1h: For a million tokens written to Anthropic's one-hour cache.
        web_search: For one search that the provider runs.
        tier: The premium rate that these prices are for, as the provider reports it in
            `service_tier`, `speed` or `inference_geo`, such as "priority".

    Raises:
        ConfigError: If a price is not a finite number of 0 or more, or `tier` is not text.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = attrs.field(default=None, metadata=ADDED_FIELD)
    web_search: float | None = attrs.field(default=None, metadata=ADDED_FIELD)
    tier: str | None = attrs.field(default=None, metadata=ADDED_FIELD)

    def __attrs_post_init__(self) -> None:
        if self.tier is not None:
            require_text("tier", self.tier)
        for name, price in attrs.asdict(self).items():
            if name == "tier" or (price is None and name not in ("input", "output")):
                continue
            if type(price) not in (int, float) or not 0 <= price < math.inf:
                unit = "one search" if name == "web_search" else "a million tokens"
                raise ConfigError(
                    f"The {name} price must be a number of 0 or more, in US dollars for "
                    f"{unit}, not {format_short_repr(price)}."
                )

    def compute_cost(self, tokens: Tokens) -> float | None:
        """Return the cost of `tokens`, or `None` if a price for some of them is missing."""
        tiers = set(tokens.get_special_rates().values())
        # A discount applies only on request, so prices given without `tier` are taken to be for it.
        expected_tiers = {self.tier} - {None, *_STANDARD_RATES}
        if (
            tokens.has_other_charges
            or (tiers if self.tier else tiers.difference(_DISCOUNT_TIERS)) != expected_tiers
            or (tokens.cache_write_1h and self.cache_write_1h is None)
            or (tokens.web_searches and self.web_search is None)
        ):
            return None
        uncached = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
        short_writes = max(0, tokens.cache_write - tokens.cache_write_1h)
        return (
            uncached * self.input
            + tokens.output * self.output
            + tokens.cache_read * (self.input if self.cache_read is None else self.cache_read)
            + short_writes * (self.input if self.cache_write is None else self.cache_write)
            + tokens.cache_write_1h * (self.cache_write_1h or 0)
        ) / 1e6 + tokens.web_searches * (self.web_search or 0)


def look_up_cost(url: str, model: str, tokens: Tokens) -> float | None:
    """Return the cost from genai-prices, if it is installed and lists `model` at `url`."""
    if tokens.has_other_charges or not _is_listed(url, model):
        return None
    try:
        return _calculate_cost(url, model, tokens)
    except ValueError:  # The counts contradict each other.
        return None


@cache
def _is_listed(url: str, model: str) -> bool:
    # No provider serves plain HTTP, so the library is not imported for a local server.
    if urlsplit(url).scheme != "https" or find_spec("genai_prices") is None:
        return False
    try:
        _calculate_cost(url, model, Tokens(1, 1))
    except LookupError:
        return False
    return True


def _calculate_cost(url: str, model: str, tokens: Tokens) -> float | None:
    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=tokens.cache_write_1h,
        web_searches=tokens.web_searches,
    )
    rates = tokens.get_special_rates()
    result = calc_price(usage, model, provider_api_url=url, price_context=rates)
    # Where it has no specific price, the library silently applies the standard one, or none.
    variants = result.model.price_variants or ()
    listed_rates = {rate for variant in variants for rate in variant.when.items()}
    prices = vars(result.model_price)
    if (
        not rates.items() <= listed_rates
        or (tokens.cache_write_1h and prices.get("cache_write_1h_mtok") is None)
        or (tokens.web_searches and prices.get("web_searches_kcount") is None)
    ):
        return None
    return float(result.total_price)
