"""Count the held-out flawed agents that the suite catches, without and with its forged cases.

An agent is caught by a case that it fails and the careful agent passes. Exits 0 if the forged
cases catch more.
"""

import sys

from evals import suite
from evals.starter import starter
from evals.targets import careful
from triage.held_out import FLAWED

import evalkit as ek


def find_catching_cases() -> dict[str, list[str]]:
    """For each flawed agent, the cases that catch it."""
    trials = ek.run(suite, [careful, *FLAWED], store=None).trials
    passed_case_ids = {
        t.case_id for t in trials if t.target == careful.name and t.status == "passed"
    }
    caught: dict[str, list[str]] = {agent.name: [] for agent in FLAWED}
    for trial in trials:
        if trial.status == "failed" and trial.case_id in passed_case_ids:
            caught[trial.target].append(trial.case_id.key)
    return caught


def main() -> int:
    starter_keys, caught = {case.id.key for case in starter}, find_catching_cases()
    before = {agent for agent, cases in caught.items() if starter_keys.intersection(cases)}
    after = {agent for agent, cases in caught.items() if cases}
    print(f"{'Flawed agent':20}{'Before':8}{'After':8}By")
    for agent, cases in caught.items():
        state_before, state_after = (
            "caught" if agent in group else "missed" for group in (before, after)
        )
        print(f"{agent:20}{state_before:8}{state_after:8}{cases[0] if cases else ''}".rstrip())
    print(f"\nOf {len(caught)}, {len(before)} are caught before hardening and {len(after)} after.")
    return 0 if len(after) > len(before) else 1


if __name__ == "__main__":
    sys.exit(main())
