"""`Threshold`: a bound on a statistic of a whole run."""

import re
from collections.abc import Mapping
from math import isfinite
from typing import Any, SupportsFloat

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, format_suggestion, require_text

CLASSIFICATION_STATISTICS = ("accuracy", "macro_f1", "weighted_f1")
_NAMED_PERCENTILES = frozendict(min=0, median=50, max=100)
_NAMED_STATISTICS = ("mean", "total", *_NAMED_PERCENTILES, *CLASSIFICATION_STATISTICS)


def _convert_bound(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, SupportsFloat) or not isfinite(value):
        raise ConfigError(
            "A Threshold's minimum and maximum must be finite numbers, "
            f"not {format_short_repr(value)}."
        )
    return float(value)


@frozen
class Threshold:
    """A bound that a statistic of each target's trials must meet for the run to pass.

    If a trial has no value, the threshold is undecided, unless no value could have met it.

    Attributes:
        name: The name of a score or classification, or `seconds`, `tokens` or `cost` for the
            agent's use in a trial.
        statistic: `mean`, `total`, `min`, `median`, `max` or a percentile such as `p95`. For a
            classification, `accuracy` (which `mean` also selects), `macro_f1` or `weighted_f1`.
        minimum: The lowest value that passes.
        maximum: The highest value that passes.

    Raises:
        ConfigError: `statistic` is unknown, there is no bound, or `minimum` is above `maximum`.
    """

    name: str
    statistic: str = "mean"
    minimum: float | None = attrs.field(default=None, kw_only=True, converter=_convert_bound)
    maximum: float | None = attrs.field(default=None, kw_only=True, converter=_convert_bound)

    def __attrs_post_init__(self) -> None:
        require_text("A Threshold's name", self.name)
        require_text("A Threshold's statistic", self.statistic)
        if self.statistic not in _NAMED_STATISTICS and self.percent is None:
            raise ConfigError(
                f"The threshold on {self.name!r} has the unknown statistic {self.statistic!r}. "
                f"Use {', '.join(_NAMED_STATISTICS)} or a percentile such as p95."
            )
        if self.minimum is None and self.maximum is None:
            raise ConfigError(f"The threshold on {self.name!r} needs a minimum or a maximum.")
        if self.minimum is not None and self.maximum is not None and self.minimum > self.maximum:
            raise ConfigError(
                f"The threshold on {self.name!r} has minimum={self.minimum} above "
                f"maximum={self.maximum}, so no run can pass."
            )

    @property
    def percent(self) -> float | None:
        """The statistic as a percentile from 0 to 100, or `None` if it is not one."""
        match = re.fullmatch(r"p([0-9]{1,2}(?:\.[0-9]+)?)", self.statistic)
        return float(match[1]) if match else _NAMED_PERCENTILES.get(self.statistic)


def parse_thresholds(argument: str, value: object) -> tuple[Threshold, ...]:
    """Convert a `Threshold`, or a list of them or of their fields as TOML tables."""
    items = [value] if isinstance(value, Threshold) else value
    if not isinstance(items, (list, tuple)) or not all(
        isinstance(item, (Threshold, Mapping)) for item in items
    ):
        raise ConfigError(
            f"{argument} must be a list of ek.Threshold, or in TOML of tables such as "
            f'{{name = "ndcg", minimum = 0.8}}, not {format_short_repr(value)}.'
        )
    return tuple([item if isinstance(item, Threshold) else _parse_table(item) for item in items])


def _parse_table(table: Mapping[str, Any]) -> Threshold:
    known_keys = attrs.fields_dict(Threshold)
    for key in table:
        if key not in known_keys:
            suggestion = format_suggestion(str(key), known_keys)
            raise ConfigError(f"A threshold has the unknown key {key!r}. {suggestion}")
    if "name" not in table:
        raise ConfigError(f"The threshold {format_short_repr(table)} needs a name.")
    return Threshold(**table)
