"""A comparison is green only if it measured enough, against the right run."""

import json

import attrs
import pytest

import evalkit as ek
from helpers.cases import write_files
from helpers.scripted import repeat_results, run_scripted

PROJECT = """
import json, pathlib
import evalkit as ek
from helpers.cases import make_case
suite = ek.Suite("s", [make_case(f"c{n:02}", prompt=str(n), tags=f"t{n % 2}") for n in range(20)])
def target(turn):
    failure_count = json.loads(pathlib.Path("failures.json").read_text())
    return "no" if int(turn.text) < failure_count else "ok"
"""


@pytest.fixture
def run_failing(cli):
    def run(failure_count, *arguments):
        write_files(".", {"evals.py": PROJECT, "failures.json": json.dumps(failure_count)})
        return cli("run", *arguments)[0], ek.load_run().id

    return run


@pytest.mark.parametrize("selection", [["--limit", 1], ["--shard", "1/4"]])
def test_a_run_of_few_cases_does_not_pass_against_a_full_run(cli, run_failing, selection):
    run_failing(0)
    assert run_failing(0, *selection, "--baseline")[0] == 3
    code, output = cli("compare")
    assert (code, "--allow-removed" in output) == (3, True)
    assert cli("compare", "--allow-removed")[0] == 0
    assert run_failing(0, *selection, "--baseline", "--allow-removed")[0] == 0


def test_a_failure_outside_the_old_selection_does_not_pass():
    old, script = run_scripted(repeat_results("p", 8), limit=1), repeat_results("p", 8)
    assert ek.compare(old, run_scripted(script)).exit_code == 0
    assert ek.compare(old, run_scripted(script | {"c5": "f"})).exit_code == 3


@pytest.mark.parametrize(
    ("case_count", "flip_count", "options", "expected"),
    [
        (5, 5, {}, 3),
        (100, 5, {}, 3),
        (100, 5, {"tolerance": 0.15}, 0),
        (100, 2, {}, 0),
        (100, 1, {"tolerance": 0}, 3),
        (100, 6, {"tolerance": 1}, 1),
        (5, 0, {}, 0),
    ],
)
def test_a_drop_beyond_the_tolerance_must_be_ruled_out(case_count, flip_count, options, expected):
    old = repeat_results("p", case_count)
    comparison = ek.compare(
        run_scripted(old), run_scripted(old | repeat_results("f", flip_count)), **options
    )
    assert comparison.exit_code == expected


@pytest.mark.parametrize("tolerance", [-0.1, 10, float("nan"), "10%"])
def test_an_invalid_tolerance_is_refused(tolerance):
    with pytest.raises(ek.ConfigError, match="tolerance must be from 0 to 1"):
        ek.compare("previous", "latest", tolerance=tolerance)


def test_bare_compare_uses_the_last_complete_run_of_the_same_selection(cli, run_failing):
    _, full_id = run_failing(1)
    _, tagged_id = run_failing(1, "--tag", "t0")
    run_failing(1, "--rerun", "failed")
    run_failing(1, "--fail-fast", "--concurrency", 1)
    run_failing(12)
    code, output = cli("compare")
    assert (code, f"Old run {full_id}" in output) == (1, True)
    run_failing(1, "--tag", "t0")
    assert f"Old run {tagged_id}" in cli("compare")[1]


@pytest.mark.parametrize(("failure_count", "expected"), [(8, 1), (2, 3)])
def test_a_regression_never_becomes_the_default_baseline(run_failing, failure_count, expected):
    run_failing(0)
    assert run_failing(failure_count)[0] == 1
    for _ in range(2):
        assert run_failing(failure_count, "--min-pass-rate", "50%", "--baseline")[0] == expected


def test_runs_of_two_grading_revisions_are_compared_only_after_a_regrade(cli, run_failing):
    run_failing(0)
    run = ek.load_run()
    info = attrs.evolve(run.info, id="old", grading_revision=1, target_infos=(), selection=None)
    ek.write_report(attrs.evolve(run, info=info), "old.json")
    for sides in (["old.json", "latest"], ["latest", "old.json"]):
        code, output = cli("compare", *sides)
        assert (code, "evalkit regrade old.json" in output) == (3, True)
    assert cli("regrade", "old.json")[0] == 0
    assert cli("compare", "latest", run.id)[0] == 0
