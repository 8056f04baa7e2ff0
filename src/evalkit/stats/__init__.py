"""Rates, intervals and tests, on plain numbers.

A *group* is one case's `(passes, trials)`. Rates and differences are fractions, from 0 to 1. A
*sample* is one case's values of a score.
"""

lazy from evalkit.stats.agreement import cohen_kappa, fleiss_kappa
lazy from evalkit.stats.changes import (
    Change,
    Difference,
    assess_change,
    case_drop_p_value,
    paired_difference,
)
lazy from evalkit.stats.correction import estimate_corrected_rate
lazy from evalkit.stats.means import estimate_mean, estimate_mean_change
lazy from evalkit.stats.rates import Estimate, Group, pass_at, pass_hat, pass_rate, percentiles

__all__ = [
    "Change",
    "Difference",
    "Estimate",
    "Group",
    "assess_change",
    "case_drop_p_value",
    "cohen_kappa",
    "estimate_corrected_rate",
    "estimate_mean",
    "estimate_mean_change",
    "fleiss_kappa",
    "paired_difference",
    "pass_at",
    "pass_hat",
    "pass_rate",
    "percentiles",
]
