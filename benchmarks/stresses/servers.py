"""A model, a judge and a service behind a server that fails in every way that it can."""

import json
import random
import re
import threading
from collections import Counter
from itertools import repeat

from helpers.protocols import ModelOutput
from helpers.servers import (
    APIS,
    ENDLESS,
    RESET,
    STALL,
    Response,
    Server,
    create_error_reply,
    create_event_stream,
)
from stresses.project import get_expected_status, get_statuses, limit_memory

_TIMEOUT = 2
_TRICKLE = Response(chunks=repeat(b" "), pause=0.1)
_WEIGHTS = {"429": 30, "5xx": 6, "reset": 4, "cut": 4, "stall": 1, "trickle": 1, "endless": 1}


class FaultInjector:
    """The fault depends on the seed, the case and the attempt, not on the order of arrival."""

    def __init__(self, rng):
        self._seed, self._lock = rng.random(), threading.Lock()
        self._attempts, self.faults = Counter(), Counter()
        self.answered, self.acted_on = set(), Counter()

    def __call__(self, request):
        number = int(re.search(rb"case (\d+)", request.body)[1])
        role = "judge" if b"It is kind." in request.body else "agent"
        with self._lock:
            self._attempts[role, number] += 1
            rng = random.Random(f"{self._seed} {role} {number} {self._attempts[role, number]}")
            [fault] = rng.choices(
                [*_WEIGHTS, None], [*_WEIGHTS.values(), 100 - sum(_WEIGHTS.values())]
            )
            self.faults[fault] += 1
            self.acted_on[role, number] += fault != "429"
            if fault is None:
                self.answered.add((role, number))
        # A truncated response would, if accepted, give the opposite verdict.
        answer = _build_response(request, role, number, truthful=fault is None)
        return {
            None: answer,
            "429": create_error_reply(429, retry_after=rng.choice([None, 0, 0.02])),
            "5xx": create_error_reply(rng.choice([500, 502, 503, 529]), "right"),
            "reset": RESET,
            "cut": _truncate_response(answer),
            "stall": STALL,
            "trickle": _TRICKLE,
            "endless": ENDLESS,
        }[fault]

    def format_summary(self):
        faults = ", ".join(f"{self.faults[name]} {name}" for name in _WEIGHTS)
        return f"{self.faults.total():,} requests ({faults})"


def _is_kind(number):
    return number % 5 != 1


def _build_response(request, role, number, truthful):
    text = "right" if (get_expected_status(number) == "passed") == truthful else "wrong"
    if request.path == "/agent":
        return Response(json.dumps({"text": text}))
    if role == "judge":
        outcome = "passed" if _is_kind(number) == truthful else "failed"
        text = json.dumps({"criteria": [{"name": "kind", "reason": "So.", "outcome": outcome}]})
    if request.json.get("stream"):
        return create_event_stream(*ModelOutput(text).stream(request.path))
    return Response(json.dumps(ModelOutput(text).body(request.path)))


def _truncate_response(answer):
    return Response(headers=answer.headers, chunks=[answer.body[: len(answer.body) // 2].encode()])


def faulty_model(project, rng, quick):
    setups = [{"API": api, **more} for api in APIS for more in ({}, {"STREAM": 1})]
    cases, status_counts, faults = 60 if quick else 150, Counter(), Counter()
    for setup in [rng.choice(setups)] if quick else setups:
        injector = FaultInjector(rng)
        flags = "--suite", "evals:judged", "--target", "evals:model", "--judge", "evals:judge"
        for number, status in _run(project, injector, cases, *flags, **setup).items():
            expected = get_expected_status(number) if _is_kind(number) else "failed"
            if ("agent", number) not in injector.answered:
                expected = "errored"
            elif (
                get_expected_status(number) == "passed"
                and ("judge", number) not in injector.answered
            ):
                expected = "undecided"
            _require_status(number, status, expected)
            status_counts[status] += 1
        faults += injector.faults
    injector.faults = faults
    return f"{injector.format_summary()}; {_summarize_statuses(status_counts)}"


def faulty_service(project, rng, quick):
    injector = FaultInjector(rng)
    actual_statuses = _run(project, injector, 60 if quick else 400, "--target", "evals:service")
    for number, status in actual_statuses.items():
        answered = ("agent", number) in injector.answered
        _require_status(number, status, get_expected_status(number) if answered else "errored")
    assert max(injector.acted_on.values()) == 1, "a turn that may have been acted on was sent again"
    summary = _summarize_statuses(Counter(actual_statuses.values()))
    return f"{injector.format_summary()}; {summary}; no turn was repeated"


def _run(project, injector, cases, *flags, **variables):
    variables |= {"CASES": cases, "TIMEOUT": _TIMEOUT}
    # A model has a timeout for each attempt. A service has only the case's.
    flags += "--concurrency", 32, "--timeout", _TIMEOUT if "evals:service" in flags else 300
    with Server(injector) as server:
        project.evalkit(
            "run", *flags, exits=(1,), under=limit_memory(), URL=server.url, **variables
        )
    actual_statuses = get_statuses(project.trials())
    assert len(actual_statuses) == cases, (
        f"only {len(actual_statuses)} of {cases} trials were reached"
    )
    return actual_statuses


def _require_status(number, status, expected):
    """On a busy machine, an answer that was sent may come too late. That is never a verdict."""
    assert status in (expected, "errored", "undecided"), (
        f"case {number} is {status}, not {expected}"
    )


def _summarize_statuses(status_counts):
    decided = status_counts["passed"] + status_counts["failed"]
    assert decided > status_counts.total() / 2, f"too few trials got through: {status_counts}"
    return f"{decided} verdicts, all right; {status_counts.total() - decided} errored or undecided"
