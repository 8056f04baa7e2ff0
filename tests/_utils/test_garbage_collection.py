import gc

import pytest

import evalkit as ek
from helpers.cases import make_suite


@pytest.mark.parametrize(("before", "during"), [(700, 50_000), (0, 0), (90_000, 90_000)])
def test_a_run_raises_only_a_low_threshold_and_restores_it(before, during):
    original, observed = gc.get_threshold(), set()

    def agent(turn):
        observed.add(gc.get_threshold()[0])
        return "ok"

    gc.set_threshold(before)
    try:
        ek.run(make_suite(), agent)
        assert (observed, gc.get_threshold()) == ({during}, (before, *original[1:]))
    finally:
        gc.set_threshold(*original)


def test_a_large_state_raises_the_threshold_until_the_run_ends():
    original, observed = gc.get_threshold(), set()
    case = ek.Case.from_prompt(
        "large", "Hi", ek.preserves_state(), world=["x" * 600_000], environment=ek.Environment("e")
    )

    def agent(turn):
        observed.add(gc.get_threshold()[0])
        return "ok"

    ek.run(case, agent, repeats=2).assert_passed()

    assert (observed, gc.get_threshold()) == ({200_001}, original)
