"""Real runs whose results are spelt out, one letter for each repeat of a case.

`p` passes, `f` fails, `e` errors, `u` is undecided, `s` is skipped and `-` is never reached.
"""

import attrs

import evalkit as ek
from helpers.cases import make_case

_REPLIES = {
    "p": ek.Reply("ok", tool_calls=[]),
    "f": ek.Reply("no", tool_calls=[]),
    "u": ek.Reply("ok"),
    "-": ek.Reply("ok", tool_calls=[]),
}


def create_scripted_target(name, script):
    letters = {key: iter(results) for key, results in script.items()}

    async def agent(turn):
        letter = next(letters[turn.text])
        if letter == "e":
            raise RuntimeError("the agent broke")
        return _REPLIES[letter]

    return ek.Target(name, lambda: agent)


def create_scripted_case(name, results="p", **options):
    needs = ["SOME_UNSET_NAME"] if "s" in results else []
    checks = ek.contains("ok"), ek.never_calls("refund")
    return make_case(name, *checks, **{"prompt": name, "needs": needs, **options})


def run_scripted(script=None, *, targets=None, tags=None, cases=None, store=None, **options):
    """Pass a `script` such as `{"a": "pf"}`, or `targets` such as `{"x": {"a": "p"}}`."""
    targets = targets or {"agent": script}
    first = next(iter(targets.values()))
    cases = cases or [
        create_scripted_case(name, results, tags=(tags or {}).get(name, ()))
        for name, results in first.items()
    ]
    run = ek.run(
        ek.Suite("s", cases),
        [create_scripted_target(*target) for target in targets.items()],
        repeats=len(next(iter(first.values()))),
        concurrency=1,
        store=store,
        **options,
    )
    reached = {
        position: trial
        for position, trial in run.trials_by_index.items()
        if targets[trial.target][trial.case_id.key][trial.repeat] != "-"
    }
    return attrs.evolve(run, trials_by_index=reached)


def repeat_results(results, number, prefix="c"):
    return {f"{prefix}{n}": results for n in range(number)}
