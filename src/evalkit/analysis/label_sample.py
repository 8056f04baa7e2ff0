"""The random sample of a run's judged checks, and the pass rates that its labels correct.

A seed puts the trials in a random order, and a sample is a prefix of that order. The estimate
derives the prefix again, so labels that were random for another set of trials cannot bias it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evalkit.core.outcomes import CheckResult, Outcome
from evalkit.results.labels import JudgedCheckRate, LabelLookup, get_sampled_label
from evalkit.results.run import Run
from evalkit.results.trial import Trial
from evalkit.stats.correction import estimate_corrected_rate
from evalkit.stats.rates import Estimate

MIN_LABEL_COUNT = 30
_MAX_SKIPPED_FRACTION = 0.1
_LOOKAHEAD_COUNT = 5  # Skipped items to read past, since later labels may make up for them.


class JudgedItem(NamedTuple):
    """One trial's check that can be labelled."""

    trial_index: int
    trial: Trial
    check: CheckResult


def list_judged_items(run: Run) -> list[JudgedItem]:
    """List the checks that the run's judge saw or, in a run without one, that await a judge."""
    return [
        JudgedItem(index, trial, check)
        for index, trial in sorted(run.trials_by_index.items())
        for check in trial.checks
        if check.criterion is not None
        and (check.judged or run.info.judge is None)
        and not (check.scale and check.scale.minimum is None)  # Every rating passes.
    ]


def shuffle_items(items: Iterable[JudgedItem], seed: int) -> list[JudgedItem]:
    """Order `items` at random. An item's rank depends on neither its result nor other trials."""

    def compute_rank(item: JudgedItem) -> bytes:
        key = ascii((seed, item.trial.case_id.key, item.trial.target, item.trial.repeat))
        return hashlib.sha256(key.encode()).digest()

    return sorted(items, key=compute_rank)


def sample_items(items: Iterable[JudgedItem], size: int, seed: int) -> list[JudgedItem]:
    """Return the items of `size` random trials of each target."""
    indexes_by_target: dict[str, set[int]] = defaultdict(set)
    sample = []
    for item in shuffle_items(items, seed):
        indexes = indexes_by_target[item.trial.target]
        if item.trial_index in indexes or len(indexes) < size:
            indexes.add(item.trial_index)
            sample.append(item)
    return sample


def compute_judged_rates(run: Run) -> tuple[JudgedCheckRate, ...]:
    """Compute the rate of each judged check on each target.

    One of `run.reported_rates` applies if it has more labels than the run's store.
    """
    if run.info.judge is None:
        return ()
    groups: dict[tuple[str, str], list[JudgedItem]] = defaultdict(list)
    for item in list_judged_items(run):
        groups[item.check.name, item.trial.target].append(item)
    lookup = run.load_labels() if groups and run.load_labels else None
    reported_rates = {(rate.check, rate.target): rate for rate in run.reported_rates}
    rates = {key: _compute_rate(items, lookup) for key, items in groups.items()}
    return tuple(
        max(rate, reported_rates.get(key, rate), key=lambda candidate: candidate.label_count)
        for key, rate in rates.items()
    )


def _compute_rate(items: Sequence[JudgedItem], lookup: LabelLookup | None) -> JudgedCheckRate:
    labels: list[bool | None] = []
    for seed in lookup.seeds if lookup else ():
        shuffled = shuffle_items(items, seed)
        if lookup and len(prefix := _read_labelled_prefix(shuffled, lookup, seed)) > len(labels):
            items, labels = shuffled, prefix
    verdicts = [item.check.outcome is Outcome.PASSED for item in items]
    label_count = len(labels) - labels.count(None)
    is_calibrated = label_count >= min(MIN_LABEL_COUNT, len(items))
    return JudgedCheckRate(
        items[0].check.name,
        items[0].trial.target,
        len(items),
        sum(verdicts),
        label_count,
        _estimate_rate(labels, verdicts) if is_calibrated else None,
    )


def _read_labelled_prefix(
    items: Iterable[JudgedItem], lookup: LabelLookup, seed: int
) -> list[bool | None]:
    """Return people's labels of the longest prefix in which few items were skipped (`None`)."""
    values: list[bool | None] = []
    length = skipped_count = 0
    for item in items:
        labels = lookup.find_labels(item.trial_index, item.check.name)
        label = get_sampled_label(labels, "person", seed)
        values.append(None if label is None else label.passed)
        skipped_count += label is None
        max_skipped_count = _MAX_SKIPPED_FRACTION * len(values)
        if label is not None and skipped_count <= max_skipped_count:
            length = len(values)
        elif skipped_count > max_skipped_count + _LOOKAHEAD_COUNT:
            break
    return values[:length]


def _estimate_rate(labels: Sequence[bool | None], verdicts: Sequence[bool]) -> Estimate:
    """Estimate the rate. People skip the hard items, so the interval allows any label for those."""
    labelled, unlabelled = verdicts[: len(labels)], verdicts[len(labels) :]
    lower, upper = (
        estimate_corrected_rate([fill if x is None else x for x in labels], labelled, unlabelled)
        for fill in (False, True)
    )
    return Estimate((lower.value + upper.value) / 2, lower.low, upper.high)
