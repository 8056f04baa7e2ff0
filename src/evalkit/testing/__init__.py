"""Test support: suites as pytest tests, audits as assertions, and the baseline agents."""

lazy from evalkit.audit.baseline_agents import echo, false_claim, filler, refusal, silence
lazy from evalkit.testing.audits import assert_falsified, assert_locked, assert_registered
lazy from evalkit.testing.declaration import suite_tests

__all__ = [
    "assert_falsified",
    "assert_locked",
    "assert_registered",
    "echo",
    "false_claim",
    "filler",
    "refusal",
    "silence",
    "suite_tests",
]
