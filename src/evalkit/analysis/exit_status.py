"""A command's exit code, and the cases that cause it. Reports mark only those as failures."""

from collections.abc import Iterable

from evalkit.results.exit_status import (
    CaseResult,
    ExitCode,
    Verdict,
    count_accepted,
    get_required_passes,
)
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo
lazy from evalkit.analysis.comparison import Comparison

HEADLINES = {
    ExitCode.PASSED: ("PASSED", "passed"),
    ExitCode.FAILED: ("FAILED", "failed"),
    ExitCode.MISCONFIGURED: ("STOPPED", "errored"),
    ExitCode.UNDECIDED: ("NOT PASSED", "undecided"),
    ExitCode.INTERRUPTED: ("INTERRUPTED", "undecided"),
}
"""The headline of each exit code, and the status that determines its color."""


def get_command_verdict(run: Run, baseline: Comparison | None) -> Verdict:
    """Combine the verdict of `run` with that of `baseline`, which can only make it worse."""
    if baseline is None or run.exit_code in (ExitCode.MISCONFIGURED, ExitCode.INTERRUPTED):
        return run.verdict
    code = min(filter(None, (run.exit_code, baseline.exit_code)), default=0)
    return Verdict(code, tuple(dict.fromkeys([*run.verdict.reasons, *baseline.reasons])))


def list_blocking_cases(run: Run, baseline: Comparison | None) -> list[CaseResult]:
    """List the results that cause a non-zero exit code, in the run's order."""
    blocking = _list_policy_violations(run.info, run.results) if run.exit_code else []
    if baseline is not None and baseline.exit_code:
        blocking += _list_baseline_violations(baseline)
    keys = {(result.case.id.key, result.target) for result in blocking}
    return [r for r in run.results if (r.case.id.key, r.target) in keys] if keys else []


def _list_policy_violations(info: RunInfo, results: Iterable[CaseResult]) -> list[CaseResult]:
    scored = [(result, count_accepted(info, result), result.attempts) for result in results]
    required_passes = dict.fromkeys(info.targets, get_required_passes(info))
    if (min_pass_rate := info.policy.min_pass_rate) is not None:
        for target in info.targets:
            target_scores = [
                (pass_count, trial_count - r.missing)
                for r, pass_count, trial_count in scored
                if r.target == target
            ]
            executed_count = sum([trial_count for _, trial_count in target_scores])
            if (
                executed_count
                and sum([pass_count for pass_count, _ in target_scores]) / executed_count
                < min_pass_rate
            ):
                required_passes[target] = (
                    info.repeats
                )  # Every trial that did not pass lowers the rate.
    return [
        result
        for result, accepted, attempts in scored
        if result.missing
        or accepted < min(attempts, required_passes[result.target])
        or (attempts < info.repeats and not info.policy.allow_skipped)
    ]


def _list_baseline_violations(baseline: Comparison) -> list[CaseResult]:
    regressed_targets = {
        m.new_target
        for m in baseline.matchups
        if m.dropped or baseline.strict or m.difference.admits_drop(baseline.tolerance)
    }
    regressed_results = [
        p.new for p in baseline.regressions if p.significant or p.new.target in regressed_targets
    ]
    return regressed_results + [case.new for case in baseline.excluded_pairs]
