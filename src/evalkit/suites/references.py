"""Executing the reference calls of a case's `matches_reference_state` checks."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit.core.events import CallObserved, ReferenceCaptured, StateCaptured
from evalkit.core.ledger import Ledger
from evalkit.core.scope import run_scope
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.environments.environment import Environment
from evalkit.environments.replay import areplay_calls
from evalkit.grading.check import Check
from evalkit.grading.checks.state import MATCHES_REFERENCE_STATE, digest_calls
from evalkit.suites.case import Case

REFERENCE_TIMEOUT_SECONDS = 300.0


async def add_reference_states(ledger: Ledger, case: Case[Any]) -> Ledger:
    """Return `ledger` with each reference state that the case's grader needs and it lacks.

    Each is computed once in a run.

    Raises:
        GradingRefused: The environment or a reference call failed.
    """
    has_state = any(isinstance(event, StateCaptured) for event in ledger.events)
    if case.environment is None or ledger.failure is not None or not has_state:
        return ledger
    scope = run_scope.get()
    cache: dict[object, asyncio.Future[ReferenceCaptured]]
    cache = scope.get_or_create(ReferenceCaptured, dict) if scope else {}
    events = {e.calls_digest: e for e in ledger.events if isinstance(e, ReferenceCaptured)}
    for calls in _iterate_reference_calls(case.grader.checks):
        if (digest := digest_calls(calls)) not in events:
            if (case, digest) not in cache:
                capture = _capture_reference(case, case.environment, calls)
                cache[case, digest] = asyncio.ensure_future(capture)
            events[digest] = await cache[case, digest]
            ledger = attrs.evolve(ledger, events=(*ledger.events, events[digest]))
    return ledger


def _iterate_reference_calls(checks: Iterable[Check[Any]]) -> Iterator[tuple[ToolCall, ...]]:
    for check in checks:
        if check.check_type is MATCHES_REFERENCE_STATE:
            yield check.params["calls"]
        yield from _iterate_reference_calls(check.parts)


async def _capture_reference(
    case: Case[Any], environment: Environment, calls: tuple[ToolCall, ...]
) -> ReferenceCaptured:
    timeout = case.timeout or REFERENCE_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout(timeout):
            events = await areplay_calls(environment, case.world, calls, case_name=case.id.key)
    except TimeoutError:
        detail = f"the reference calls took more than {timeout:g} s; Case(timeout=) raises it"
        raise GradingRefused(RefusalReason.CHECK_CRASHED, detail) from None
    observed_calls = [event.call for event in events if isinstance(event, CallObserved)]
    for call, observed in zip(calls, observed_calls, strict=True):
        # A reference that did nothing would pass an agent that does nothing.
        if observed.status is CallStatus.FAILED and call.status is not CallStatus.FAILED:
            raise GradingRefused(
                RefusalReason.CHECK_CRASHED,
                f"the reference call of {call.name} failed: {observed.result} "
                '(correct it, or give it status="failed" if that is intended)',
            )
    state = next(event for event in events if isinstance(event, StateCaptured))
    return ReferenceCaptured(0, digest_calls(calls), state.before, state.changes)
