"""The JSON payloads that the page's script reads: trials, run overviews and comparisons."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from evalkit._utils.json_value import to_json_value
from evalkit.analysis.comparison import Comparison, TargetComparison
from evalkit.analysis.exit_status import HEADLINES, get_command_verdict
from evalkit.analysis.pairing import CaseChange
from evalkit.analysis.summary import Costs, Statistics, TrialCounts, summarize
from evalkit.core.calls import CallHistory, trace_calls
from evalkit.core.ledger import Entry, Ledger, Sent
from evalkit.core.outcomes import Status
from evalkit.core.state import StateChange
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.results.exit_status import CaseResult, ExitCode
from evalkit.results.observations import Observations, format_line_diff, read_observations
from evalkit.results.run import Run
from evalkit.results.run_info import Plan, RunInfo
from evalkit.results.trial import Trial
from evalkit.storage.codec import encode_details, encode_record
from evalkit.viewer.attachments import encode_attachment
from evalkit.viewer.measure_payloads import encode_measures, encode_score_comparison

Data = dict[str, Any]

_MAX_INLINE_JSON_LENGTH = 160
_MAX_STATE_CHANGES = 500


def encode_trial_payload(trial: Trial) -> Data:
    """Encode one trial with its transcript, omitting empty and false values."""
    details = encode_details(trial)
    details.get("judgment", {}).pop("judge", None)  # The run names its judge once.
    return (
        details | _omit_empty(checks=encode_record(trial.checks)) | encode_transcript(trial.ledger)
    )


def encode_transcript(ledger: Ledger) -> Data:
    """Encode what happened in a trial, without any part of its grade."""
    return _omit_empty(
        conversations=_encode_conversations(ledger),
        redacted=ledger.redacted,
        environment=(observations := read_observations(ledger))
        and _encode_observations(observations),
    )


def _encode_observations(observations: Observations) -> Data:
    changes = observations.changes
    return {"changeCount": None if changes is None else len(changes)} | _omit_empty(
        name=observations.name,
        changes=[_encode_state_change(change) for change in (changes or ())[:_MAX_STATE_CHANGES]],
        gap=observations.gap,
        faults=[_omit_empty(**fault._asdict()) for fault in observations.faults],
        misreports=[{"at": m.entry_index, "text": m.describe()} for m in observations.misreports],
    )


def _encode_state_change(change: StateChange) -> Data:
    data = _omit_empty(path=change.path, kind=change.kind, tool=change.tool)
    if diff := format_line_diff(change):
        return data | {"diff": diff}
    # As JSON, so that "1" differs from 1, and null from a missing value.
    before, after = (
        json.dumps(value, ensure_ascii=False, indent=2) for value in (change.before, change.after)
    )
    return data | _omit_empty(
        before=change.kind != "added" and before, after=change.kind != "deleted" and after
    )


def _encode_conversations(ledger: Ledger) -> list[Data]:
    pending_calls = [h for h in trace_calls(ledger, frozenset(range(len(ledger)))) if h.parked]
    conversations: dict[str, Data] = {}
    for index, entry in enumerate(ledger):
        conversation = entry.conversation
        if conversation.id not in conversations:
            conversations[conversation.id] = {
                "kind": conversation.kind,
                "participants": conversation.participants,
                "entries": [],
            }
        flags = _omit_empty(aside=not entry.addressed, setup=not entry.graded, sender=entry.sender)
        content = _encode_entry(entry, [h for h in pending_calls if index in h.reported_at])
        content |= _omit_empty(attachments=[*map(encode_attachment, entry.attachments)])
        conversations[conversation.id]["entries"].append({"at": index, **flags, **content})
    return list(conversations.values())


def _encode_entry(entry: Entry, pending_calls: list[CallHistory]) -> Data:
    if isinstance(entry, Sent):
        return _omit_empty(
            text=entry.input is None and entry.text,
            value=_format_json(entry.input),
            approvals=[
                _omit_empty(name=a.call.name, approved=a.approved, reason=a.reason)
                for a in entry.approvals
            ],
        )
    reply = entry.reply
    return _omit_empty(
        agent=True,
        text=reply.text,
        value=_format_json(reply.output),
        interim=reply.interim,
        reasoning=reply.reasoning,
        calls=[_encode_call(call, pending_calls) for call in reply.tool_calls or ()],
        uncaptured=reply.tool_calls is None,
        delegations=reply.delegations,
        refused=reply.refused,
        truncated=reply.cut_off,
        gaps=[{"kind": gap.kind, "reason": gap.reason} for gap in reply.gaps],
        seconds=entry.seconds,
    )


def _encode_call(call: ToolCall, pending_calls: list[CallHistory]) -> Data:
    """Encode a call. One that was pending and then executed records whether it was approved."""
    state = "uncertain" if call.may_have_run else call.status.value
    for history in pending_calls if call.status is CallStatus.EXECUTED else ():
        pending_call = history.call
        is_same_call = (pending_call.name, pending_call.id) == (call.name, call.id)
        if history.ran and is_same_call and call.arguments in (pending_call.arguments, {}):
            state = "approved" if history.approved else "unapproved"
    return _omit_empty(
        name=call.name,
        state=state,
        arguments=_format_json(call.arguments),
        rawArguments=_format_json(call.raw_arguments),
        aliases=call.aliases,
        result=_format_json(call.result),
    )


def _format_json(value: object) -> str | None:
    # As text, because a browser would round long integers and refuse NaN.
    if value is None or isinstance(value, str):
        return value
    json_value = to_json_value(value)
    line = json.dumps(json_value, ensure_ascii=False)
    return (
        line
        if len(line) <= _MAX_INLINE_JSON_LENGTH
        else json.dumps(json_value, ensure_ascii=False, indent=2)
    )


def _omit_empty(**fields: object) -> Data:
    return {name: value for name, value in fields.items() if value}


_NEVER_REACHED, _NOT_PLANNED = "m", "-"


def encode_overview(run: Run, baseline: Comparison | None = None) -> Data:
    """Encode a run without its transcripts: the verdict, statistics and grid."""
    exit_code, reasons = get_command_verdict(run, baseline)
    headline, style = HEADLINES[ExitCode(exit_code)]
    summary = summarize(run)
    return {
        **encode_run_info(run.info),
        "headline": headline.lower(),
        "style": style,
        "summary": run.summary,
        "reasons": [*reasons, *(baseline.advice if baseline else ())],
        "baseline": baseline and {"id": baseline.old.id, **encode_comparison_payload(baseline)},
        "policy": encode_record(run.info.policy),
        "statistics": [_encode_statistics(statistics) for statistics in summary.by_target.values()],
        **_omit_empty(judgedChecks=encode_record(summary.judged_checks)),
        **encode_measures(run, summary),
        **_encode_cases(run.plan),
        **_encode_trial_columns(run),
    }


def encode_run_info(info: RunInfo) -> Data:
    return {
        "id": info.id,
        "suite": info.suite,
        "kind": info.kind,
        "parents": info.parents,
        "shard": info.shard,
        "started": info.started,
        "finished": info.finished,
        "stopped": info.stop is not None,
        "targets": info.targets,
        "repeats": info.repeats,
        "judge": info.judge and info.judge.model,
        "transcripts": info.transcripts,
        "hardening": info.hardening and attrs.asdict(info.hardening),
    }


def encode_counts(counts: Mapping[Status, int], missing: int) -> Data:
    return {**{status.value: count for status, count in counts.items()}, "missing": missing}


def encode_trial_counts(tally: TrialCounts) -> Data:
    rate = tally.rate and tally.rate._asdict()
    return {"counts": encode_counts(tally.counts, tally.missing), "rate": rate}


def _encode_statistics(statistics: Statistics) -> Data:
    k = max(statistics.pass_hat, default=1)
    return {
        **encode_trial_counts(statistics.tally),
        "repeated": k > 1 and {"k": k, "all": statistics.pass_hat[k], "any": statistics.pass_at[k]},
        "tags": [
            {"name": tag, **encode_trial_counts(tally)} for tag, tally in statistics.by_tag.items()
        ],
        "checks": [
            (c.name, c.advisory, c.passed, c.failed, c.undecided) for c in statistics.by_check
        ],
        **attrs.asdict(statistics.costs),
    }


def _encode_cases(plan: Plan) -> Data:
    """Encode the cases, storing a description that several cases have in common once."""
    description_indexes: dict[tuple[object, ...], int] = {}
    descriptions: list[Data] = []
    cases = []
    for case in plan.cases:
        common = (case.description.scenario, case.id.version, case.grader_id, case.tags)
        description_index = description_indexes.setdefault(
            (*common, case.origin), len(description_indexes)
        )
        if description_index == len(descriptions):
            descriptions.append(
                {
                    **attrs.asdict(case.description),
                    "version": case.id.version,
                    "grader": str(case.grader_id),
                    "origin": str(case.origin),
                    "tags": sorted(case.tags),
                }
            )
        cases.append((case.id.key, description_index))
    return {"descriptions": descriptions, "cases": cases}


def _encode_trial_columns(run: Run) -> Data:
    """Encode one item per trial index. A status is its first letter; `cause` indexes `causes`."""
    plan = run.plan
    size = len(plan.cases) * len(plan.targets) * plan.repeats
    statuses = [_NOT_PLANNED] * size
    for index in plan.iterate_indexes():
        statuses[index] = _NEVER_REACHED
    causes: dict[tuple[str, ...], int] = {(): 0}
    cause_indexes = [0] * size
    seconds: list[float | None] = [None] * size
    costs = {}
    for index, trial in run.trials_by_index.items():
        statuses[index] = trial.status[0]
        seconds[index] = trial.seconds and round(trial.seconds, 4)
        if trial.usage.cost is not None:
            costs[index] = trial.usage.cost
        if trial.status is not Status.PASSED:
            cause_indexes[index] = causes.setdefault(_list_causes(trial), len(causes))
    return {
        "statuses": "".join(statuses),
        "causes": list(causes),
        "cause": cause_indexes,
        "seconds": seconds,
        "costs": costs or None,
    }


def _list_causes(trial: Trial) -> tuple[str, ...]:
    if trial.refusal is not None:
        return (trial.refusal.reason,)
    return (*[f"needs {need}" for need in trial.unmet], *[c.name for c in trial.blocking_checks])


def encode_comparison_payload(comparison: Comparison, *, quote_prompts: bool = False) -> Data:
    return {
        "summary": comparison.summary,
        "exitCode": comparison.exit_code,
        "reasons": [*comparison.reasons, *comparison.advice],
        "matchups": [
            _encode_target_comparison(matchup, quote_prompts) for matchup in comparison.matchups
        ],
        "regressions": [_encode_case_change(change) for change in comparison.regressions],
        "fixes": [_encode_case_change(change) for change in comparison.fixes],
        "excluded": [
            _encode_change_row(s.old, s.new, s.obstacle) for s in comparison.excluded_pairs
        ],
        "added": [_encode_change_row(None, result) for result in comparison.added],
        "removed": [_encode_change_row(result, None) for result in comparison.removed],
    }


def _encode_target_comparison(matchup: TargetComparison, quote_prompts: bool) -> Data:
    changes = [change if quote_prompts else change.strip() for change in matchup.target_changes]
    return {
        **attrs.asdict(matchup, recurse=False),
        "conclusion": matchup.conclusion,
        "difference": matchup.difference._asdict(),
        "target_changes": [[change.name, *change.format_values()] for change in changes],
        "scores": [encode_score_comparison(*item) for item in matchup.scores.items()],
        "usage_changes": encode_record(matchup.usage_changes),
        "old_costs": _encode_costs(matchup.old_costs),
        "new_costs": _encode_costs(matchup.new_costs),
    }


def _encode_costs(costs: Costs) -> Data:
    return {
        "seconds": costs.latency and costs.latency.median,
        "tokens": costs.agent.tokens_per_trial,
        "cost": costs.agent.cost_per_trial,
    }


def _encode_case_change(change: CaseChange) -> Data:
    return _encode_change_row(
        change.old, change.new, "more than noise by itself" if change.significant else ""
    )


def _encode_change_row(old: CaseResult | None, new: CaseResult | None, note: str = "") -> Data:
    """Encode the case key and target names by which the script finds the trials."""
    key = next(result.case.id.key for result in (new, old) if result)
    return {"key": key, "old": old and old.target, "new": new and new.target, "note": note}
