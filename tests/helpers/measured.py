"""Runs with scripted scores and labels. A reply is the JSON of the value that the check reads."""

import json
from itertools import cycle

import evalkit as ek
from helpers.cases import make_case, make_suite

ERROR = "(the agent raises)"


def read_value(evidence):
    return json.loads(evidence.responses[0].text)


def create_agent(values, cost=None):
    """Return an agent that answers the prompt N with `values[N]`, or a tuple's items in turn."""
    answers = [cycle(value if isinstance(value, tuple) else [value]) for value in values]

    async def agent(turn):
        value = next(answers[int(turn.text)])
        if value == ERROR:
            raise RuntimeError("unavailable")
        return ek.Reply(json.dumps(value), usage=ek.Usage(10, 5, cost))

    return agent


def build_scored_suite(case_count, names=("quality",), **check_options):
    checks = [ek.measures_score(name, read_value, **check_options) for name in names]
    checks.append(ek.matches("."))
    return make_suite(*(make_case(f"c{n}", *checks, prompt=str(n)) for n in range(case_count)))


def run_scores(values, *, names=("quality",), higher_is_better=True, cost=None, **options):
    cases = build_scored_suite(len(values), names, higher_is_better=higher_is_better)
    return ek.run(cases, create_agent(values, cost), **{"store": None} | options)


def run_labels(pairs, **options):
    """Run one case for each `(expected, predicted)`."""
    cases = [
        make_case(
            f"c{n}", ek.predicts_label("intent", read_value, expected=expected), prompt=str(n)
        )
        for n, (expected, _) in enumerate(pairs)
    ]
    agent = create_agent([predicted for _, predicted in pairs])
    return ek.run(make_suite(*cases), agent, **{"store": None} | options)
