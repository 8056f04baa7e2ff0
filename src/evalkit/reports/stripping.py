"""Removal of transcripts, and of the text that may quote them, from a run."""

from collections.abc import Mapping
from functools import lru_cache

import attrs

from evalkit.core.outcomes import CheckResult
from evalkit.results.measures import list_measures
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo, Stop, StopKind, strip_setting
from evalkit.results.trial import Trial

_PLACEHOLDER = "(left out)"


def strip_transcripts(run: Run) -> Run:
    """Drop the ledgers and all that may quote them: details, reasons, errors and tracebacks.

    What the suite's author wrote stays: names, descriptions and criteria. So do all the figures.
    """
    placeholders = _assign_label_placeholders(run)
    trials = {
        index: _strip_trial(trial, placeholders) for index, trial in run.trials_by_index.items()
    }
    return attrs.evolve(run, info=_strip_run_info(run.info), trials_by_index=trials)


def _assign_label_placeholders(run: Run) -> frozendict[str, str]:
    """Map each predicted label that is no class, and so is the agent's text, to a placeholder.

    The placeholders are distinct, because macro F1 depends on the number of labels.
    """
    classes = {measure.expected_label for measure in list_measures(run.plan.cases)} | {None}
    labels = dict.fromkeys(
        check.predicted_label or ""
        for trial in run.trials
        for check in trial.checks
        if check.predicted_label not in classes
    )
    return frozendict({label: f"(left out {n})" for n, label in enumerate(labels, 1)})


def _strip_run_info(info: RunInfo) -> RunInfo:
    stop = info.stop
    if stop is not None and stop.kind in (StopKind.MISCONFIGURED, StopKind.UNREACHABLE):
        stop = Stop(
            stop.kind, f"stopped as {stop.kind}; the message is left out with the transcripts"
        )
    target_infos = tuple(
        attrs.evolve(
            target,
            settings={name: strip_setting(name, value) for name, value in target.settings.items()},
        )
        for target in info.target_infos
    )
    return attrs.evolve(info, target_infos=target_infos, stop=stop, transcripts=False)


def _strip_trial(trial: Trial, placeholders: frozendict[str, str]) -> Trial:
    refusal, judgment = trial.refusal, trial.judgment
    return Trial(
        trial.case,
        trial.target,
        trial.repeat,
        trial.status,
        _strip_checks(trial.checks, placeholders),
        trial.started,
        trial.seconds,
        trial.usage,
        refusal and attrs.evolve(refusal, detail=_PLACEHOLDER, traceback=None),
        judgment and attrs.evolve(judgment, problem=judgment.problem and _PLACEHOLDER, answer=None),
        trial.unmet,
    )


@lru_cache(maxsize=256)
def _strip_checks(
    checks: tuple[CheckResult, ...], placeholders: frozendict[str, str]
) -> tuple[CheckResult, ...]:
    return tuple([_strip_check(check, placeholders) for check in checks])


def _strip_check(check: CheckResult, placeholders: Mapping[str, str]) -> CheckResult:
    label = check.predicted_label
    label = None if label is None else placeholders.get(label, label)
    return attrs.evolve(
        check, detail=_PLACEHOLDER, cites=(), cited_calls=(), sources=None, predicted_label=label
    )
