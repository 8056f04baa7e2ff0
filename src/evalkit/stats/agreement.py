"""Inter-rater agreement, corrected for chance."""

from collections import Counter
from collections.abc import Hashable, Iterable
from math import nan

from evalkit._utils.errors import ConfigError


def cohen_kappa(a: Iterable[Hashable], b: Iterable[Hashable]) -> float:
    """Compute Cohen's kappa for two raters' labels of the same items.

    Args:
        a: The first rater's labels.
        b: The second rater's labels, in the same order.

    Returns:
        1 for full agreement, 0 for the agreement expected from each rater's label frequencies,
            and `nan` if both raters use one and the same label throughout.

    Raises:
        ConfigError: `a` and `b` are empty or differ in length.
    """
    first, second = list(a), list(b)
    if len(first) != len(second) or not first:
        raise ConfigError(
            f"cohen_kappa needs one label an item from each rater, but got {len(first)} "
            f"and {len(second)} labels."
        )
    agreement_count = sum(
        label_a == label_b for label_a, label_b in zip(first, second, strict=True)
    )
    label_counts = Counter(second)
    expected_agreement = sum(count * label_counts[label] for label, count in Counter(first).items())
    return _compute_kappa(agreement_count / len(first), expected_agreement / len(first) ** 2)


def fleiss_kappa(items: Iterable[Iterable[Hashable]]) -> float:
    """Compute Fleiss' kappa for two or more raters.

    Args:
        items: The labels of each item.

    Returns:
        1 for full agreement, 0 for the agreement expected from the pooled label frequencies,
            and `nan` if only one label occurs.

    Raises:
        ConfigError: The items differ in their number of labels, or have fewer than two.
    """
    label_counts: Counter[Hashable] = Counter()
    sizes, agreeing_pairs = set(), 0
    for labels, count in Counter(map(tuple, items)).items():
        sizes.add(len(labels))
        for label, rater_count in Counter(labels).items():
            label_counts[label] += rater_count * count
            agreeing_pairs += rater_count * (rater_count - 1) * count
    if len(sizes) != 1 or min(sizes) < 2:
        raise ConfigError(
            "fleiss_kappa needs items that all have the same number of labels, two or more, "
            f"but the numbers are {sorted(sizes)}."
        )
    total = label_counts.total()
    expected_agreement = sum(count**2 for count in label_counts.values()) / total**2
    return _compute_kappa(agreeing_pairs / (total * (min(sizes) - 1)), expected_agreement)


def _compute_kappa(observed: float, expected_agreement: float) -> float:
    return (
        (observed - expected_agreement) / (1 - expected_agreement)
        if expected_agreement < 1
        else nan
    )
