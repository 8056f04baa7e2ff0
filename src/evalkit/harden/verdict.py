"""The ship verdict."""

import math
from enum import StrEnum

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr

MIN_POWER = 80.0
MIN_PASS_RATE = 85.0


class ShipVerdict(StrEnum):
    """`HOLD`: the suite is too weak. `NOT_READY`: the agent is. `APPROVED`: neither is."""

    HOLD = "HOLD"
    NOT_READY = "NOT READY"
    APPROVED = "APPROVED"

    @property
    def style(self) -> str:
        """The status whose color a report gives it."""
        return {"HOLD": "undecided", "NOT READY": "failed", "APPROVED": "passed"}[self.value]


def ship_verdict(
    power: float,
    pass_rate: float,
    *,
    min_power: float = MIN_POWER,
    min_pass_rate: float = MIN_PASS_RATE,
) -> ShipVerdict:
    """Decide whether an agent may ship. Every argument is on a scale of 0 to 100.

    Args:
        power: The suite's detection power.
        pass_rate: The agent's pass rate.
        min_power: The power below which the verdict is `HOLD`.
        min_pass_rate: The pass rate below which the verdict is `NOT READY`.

    Returns:
        The verdict.

    Raises:
        ConfigError: A number is out of range, or a threshold is a fraction such as 0.85.
    """
    require_percent("power", power)
    require_percent("pass_rate", pass_rate)
    require_threshold("min_power", min_power)
    require_threshold("min_pass_rate", min_pass_rate)
    if power < min_power:
        return ShipVerdict.HOLD
    return ShipVerdict.NOT_READY if pass_rate < min_pass_rate else ShipVerdict.APPROVED


def require_percent(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= 100:
        raise ConfigError(
            f"{argument} must be a number from 0 to 100, not {format_short_repr(value)}."
        )
    return value


def require_threshold(argument: str, value: object) -> float:
    """Validate a percentage. A fraction such as 0.85 would approve almost any agent."""
    percent = require_percent(argument, value)
    if 0 < percent <= 1:
        raise ConfigError(
            f"{argument} is on a scale of 0 to 100 here, so write {percent * 100:g}, "
            f"not {percent:g}."
        )
    return percent


def format_score(percent: float) -> str:
    """Round down to one decimal, so that 79.96 is not displayed as the threshold of 80."""
    return f"{math.floor(round(percent * 10, 6)) / 10:g}"
