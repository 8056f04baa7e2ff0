"""Trials are recorded in groups only late in a fast run, so these runs are long."""

import os
import threading
import time

import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite

CASE_COUNT = 320
LATE_INDEXES = range(300, 316)


@pytest.fixture(scope="module")
def suite():
    return make_suite(*(make_case(f"c{n}", prompt=str(n)) for n in range(CASE_COUNT)))


class TrialListener(ek.Observer):
    def __init__(self, on_trial=lambda trial: None):
        self.trial_count, self._on_trial = 0, on_trial

    def trial_finished(self, trial):
        self.trial_count += 1
        self._on_trial(trial)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_group_is_stored_before_it_is_reported_and_is_no_larger_than_the_concurrency(
    suite, concurrency
):
    unreported_counts, unstored_ids = [], []

    def find_in_store(trial):
        if listener.trial_count in LATE_INDEXES and trial not in ek.load_run().trials:
            unstored_ids.append(trial.case_id)

    async def agent(turn):
        unreported_counts.append(int(turn.text) - listener.trial_count)
        return "ok"

    listener = TrialListener(find_in_store)
    ek.run(suite, agent, concurrency=concurrency, observer=listener).assert_passed()
    assert unstored_ids == []
    assert set(unreported_counts[:32]) == {0}
    assert max(unreported_counts) == concurrency - 1


def test_a_slow_episode_is_recorded_before_the_next_agent_starts(suite):
    listener, unreported_counts = TrialListener(), []

    async def blocking_agent(turn):
        if int(turn.text) in LATE_INDEXES:
            unreported_counts.append(int(turn.text) - listener.trial_count)
            time.sleep(0.003)
        return "ok"

    ek.run(suite, blocking_agent, observer=listener)
    assert set(unreported_counts[1:]) == {0}


@pytest.mark.parametrize("last_index", [300, 303])
@pytest.mark.parametrize("limit", ["fail_fast", "max_tokens"])
def test_no_agent_starts_after_the_result_that_stops_the_run(suite, limit, last_index):
    calls = []

    async def agent(turn):
        calls.append(turn.text)
        if int(turn.text) == last_index:
            return ek.Reply("no", usage=ek.Usage(1, 1))
        return ek.Reply("ok", usage=ek.Usage(0, 0))

    ek.run(suite, agent, **{limit: True if limit == "fail_fast" else 1})
    assert len(calls) == last_index + 1


@pytest.mark.parametrize("interrupted_index", [300, 303])
def test_an_interruption_keeps_the_finished_episodes_of_its_group(suite, interrupted_index):
    async def agent(turn):
        if int(turn.text) == interrupted_index:
            raise KeyboardInterrupt
        return "ok"

    with pytest.raises(KeyboardInterrupt):
        ek.run(suite, agent)
    assert len(ek.load_run().trials) == interrupted_index


def test_a_credential_that_the_next_agent_replaces_is_still_redacted(suite, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "")

    async def agent(turn):
        if int(turn.text) not in LATE_INDEXES:
            return "ok"
        os.environ["SERVICE_API_KEY"] = key = f"sk-{os.urandom(16).hex()}"
        return f"ok {key}"

    trials = ek.run(suite, agent).trials
    assert {trials[index].responses[0].text for index in LATE_INDEXES} == {"ok [redacted]"}


@pytest.mark.parametrize("blocked_index", [0, 3, 7])
def test_a_sync_agent_that_blocks_delays_no_other_trial(blocked_index):
    others_reported = threading.Event()
    listener = TrialListener(lambda _: listener.trial_count == 7 and others_reported.set())

    def agent(turn):
        return "ok" if int(turn.text) != blocked_index or others_reported.wait(20) else "no"

    cases = [make_case(f"c{n}", prompt=str(n)) for n in range(8)]
    ek.run(make_suite(*cases), agent, observer=listener).assert_passed()
