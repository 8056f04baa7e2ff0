"""Formatting of numbers whose scale is unknown."""


def format_number(value: float) -> str:
    """Format `value` with four decimals, or fewer if it is large, or an exponent if extreme."""
    magnitude = abs(value)
    if magnitude >= 1e12 or 0 < magnitude < 1e-3:
        return f"{value:.3g}"
    return f"{value + 0.0:,.{4 if magnitude < 10 else 2 if magnitude < 1000 else 1}f}"
