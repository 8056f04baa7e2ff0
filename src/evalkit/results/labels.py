"""Labels: a person's or a model's own verdicts on judged criteria."""

import time
from collections.abc import Sequence
from typing import Literal, Protocol

import attrs

from evalkit._utils.constraints import Count, UnixTime
from evalkit._utils.records import frozen
from evalkit.core.outcomes import CheckResult
from evalkit.stats.rates import Estimate

type LabelSource = Literal["person", "model"]

LABEL_SOURCES = ("person", "model")


@frozen
class Label:
    """One verdict on whether a transcript meets a criterion.

    Attributes:
        transcript_digest: The result of `compute_transcript_digest` for the trial's ledger.
        criterion: The text of the criterion.
        passed: Whether the transcript meets the criterion.
        source: `"person"` or `"model"`.
        note: The labeller's comment.
        is_random_sample: Whether the transcript was drawn at random, as estimates require.
        created: The Unix time at which the label was given.
        seed: The seed of the random sample.
        labeller: The name of the person or model.
        check: The name of the check that had the criterion.
        run_id: The run that was labelled, which `prune` keeps.
    """

    transcript_digest: str
    criterion: str
    passed: bool
    source: str
    note: str = ""
    is_random_sample: bool = False
    created: UnixTime = attrs.field(factory=time.time, eq=False)
    seed: int = 0
    labeller: str = ""
    check: str = ""
    run_id: str = ""


@frozen
class JudgedCheckRate:
    """The pass rate of one judged check on one target, among the trials that the judge saw.

    Attributes:
        check: The check's name.
        target: The target's name.
        judged_count: The number of trials about which the judge was asked.
        passed_count: The number that it passed.
        label_count: The number of people's labels in the random sample.
        corrected_rate: The rate that people would give, or `None` if there are too few labels.
    """

    check: str
    target: str
    judged_count: Count
    passed_count: Count
    label_count: Count
    corrected_rate: Estimate | None


class LabelLookup(Protocol):
    """The labels that apply to a run. `seeds` are those of the samples that have labels."""

    seeds: Sequence[int]

    def find_labels(self, trial_index: int, check_name: str) -> list[Label]: ...


def format_criterion(check: CheckResult) -> str:
    """Return all that a labeller needs to decide `check`: its criterion, minimum and sources."""
    lines = [check.criterion or ""]
    if check.scale is not None:
        lines.append(f"The minimum rating that passes is {check.scale.minimum}.")
    return "\n".join([*lines, *(f"Source: {source}" for source in check.sources or ())])


def get_latest_label(labels: Sequence[Label], source: str) -> Label | None:
    """Return the last of `labels` that `source` gave, which supersedes the earlier ones."""
    return next((label for label in reversed(labels) if label.source == source), None)


def get_sampled_label(labels: Sequence[Label], source: str, seed: int) -> Label | None:
    """Return the last of `labels` that `source` gave in the random sample of `seed`."""
    return get_latest_label([x for x in labels if x.is_random_sample and x.seed == seed], source)


def list_effective_labels(labels: Sequence[Label]) -> list[Label]:
    """Drop the superseded `labels` of one transcript and criterion, and keep the order.

    Each source's latest label remains, and so does its latest one in each random sample.
    """
    return [
        label
        for label in labels
        if label is get_latest_label(labels, label.source)
        or label is get_sampled_label(labels, label.source, label.seed)
    ]
