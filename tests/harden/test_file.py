"""The file of forged cases, and the lock."""

import re
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from evalkit.harden import Transformation, harden, with_forged
from helpers.hardening import (
    HARD,
    create_quiz_case,
    create_quiz_suite,
    edit_case_file,
    read_entries,
    robust_agent,
)

FILE = Path("forged.json")


def forge_cases(suite=None, rewrite=lambda original: f"¡{original.text}", **options):
    transformations = [Transformation("mine", HARD, rewrite)]
    return harden(
        suite or create_quiz_suite(),
        robust_agent,
        dimensions=[HARD],
        transformations=transformations,
        store=None,
        **{"per_round": 1} | options,
    )


def test_a_case_is_readable_and_says_where_it_came_from():
    result = forge_cases(create_quiz_case("Spain"))
    [entry] = read_entries()
    assert entry.items() >= {
        *{"version": 1, "dimension": "hard", "round": 1, "parent": "spain"}.items(),
        ("author", "transformation: mine"),
    }
    assert "¡Please" in FILE.read_text(encoding="utf-8")
    assert 'with_forged(suite, "forged.json")' in result.notes[-1]
    origin = with_forged(create_quiz_suite(), FILE).cases[-1].origin
    assert entry["name"] in FILE.read_text(encoding="utf-8").split("\n")[origin.line - 1]


def test_edits_stay_and_deleted_cases_do_not_come_back():
    forge_cases(per_round=3)

    def revise_entries(content):
        del content["cases"][0]
        content["cases"][0]["prompt"] = " ".join(content["cases"][0]["prompt"].split()[1:])

    edit_case_file(revise_entries)
    before = read_entries()
    assert len(forge_cases(per_round=4).rounds[1].forged) == 1
    assert read_entries()[:2] == before
    assert len(read_entries()) == 3


def test_an_edit_made_while_the_loop_runs_stays():
    forge_cases()
    forge_cases(
        on_round=lambda r: (
            r.rounds[1:] or edit_case_file(lambda c: c["cases"][0].update(prompt="Mine"))
        )
    )
    assert [entry["prompt"] == "Mine" for entry in read_entries()] == [True, False]


def test_the_registered_file_receives_the_new_cases():
    Path("mine.json").touch()
    result = forge_cases(ek.Suite("outer", [with_forged(create_quiz_suite(), "mine.json")]))
    assert (len(read_entries("mine.json")), FILE.exists()) == (1, False)
    assert not any("Register" in note for note in result.notes)
    assert forge_cases(with_forged(create_quiz_suite(), "mine.json"), rounds=0).rounds[0].cases == 5


def test_two_registered_files_need_a_choice():
    parts = []
    for country in ("Spain", "Italy"):
        Path(country).touch()
        parts.append(with_forged(create_quiz_case(country), country))
    with pytest.raises(ek.ConfigError, match="--forged"):
        forge_cases(ek.Suite("both", parts))
    forge_cases(ek.Suite("both", parts), forged="Spain", per_round=2)
    assert [entry["parent"] for entry in read_entries("Spain")] == ["spain"]


def test_new_cases_join_the_lock_and_nothing_else_does():
    FILE.touch()
    ek.lock(with_forged(create_quiz_suite(), FILE))
    changed = [
        create_quiz_case("France", "France?"),
        *create_quiz_suite().cases[1:],
        create_quiz_case("Spain", "Spain?", "b"),
    ]
    result = forge_cases(with_forged(ek.Suite("quiz", changed), FILE), per_round=5)
    assert result.notes[-1] == "Added 5 cases to evalkit.lock."
    findings = ek.check(with_forged(ek.Suite("quiz", changed), FILE), only="lock").findings
    assert {finding.subject for finding in findings} == {"france/v1", "b/v1", "b.grader/v1"}


def test_unregistered_cases_stay_out_of_the_lock():
    ek.lock(create_quiz_suite())
    forge_cases()
    assert not ek.check(create_quiz_suite(), only="lock").findings


def test_a_missing_file_is_an_error():
    with pytest.raises(ek.ConfigError, match="create an empty file"):
        with_forged(create_quiz_suite(), FILE)


def test_a_reworded_parent_must_be_confirmed_and_raises_the_version():
    forge_cases(create_quiz_case("Spain"))
    parent = attrs.evolve(create_quiz_case("Spain", "Spain?"), id=ek.CaseId("spain", version=2))
    with pytest.raises(ek.ConfigError, match=r"forged.json:\d+: .* reworded") as refused:
        with_forged(parent, FILE)
    digest = re.search(r'"parent_digest": "(\w+)"', str(refused.value))[1]
    edit_case_file(lambda content: content["cases"][0].update(parent_digest=digest))
    assert with_forged(parent, FILE).cases[-1].id.version == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parent": "spian"}, "Did you mean 'spain'"),
        ({"promt": "x"}, "promt: Extra inputs"),
        ({"parent_digest": None}, "either grading or parent_digest"),
        ({"name": "no spaces"}, "cannot name a case"),
        ({"grading": {"expected": "x", "checks": [{"kind": "eval", "value": "1"}]}}, "kind"),
    ],
)
def test_a_bad_edit_is_named(change, message):
    forge_cases()
    edit_case_file(lambda content: content["cases"][0].update(change))
    with pytest.raises(ek.ConfigError, match=message):
        with_forged(create_quiz_suite(), FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 3, "novel": 1}', "newer evalkit"),
        (b'\n{"format": 1,\n"cases": [],}', "forged.json:3 .* trailing comma"),
        (b'{"name": "a package"}', "not a file of forged cases"),
        (b"[" * 100_000, "nested"),
        (b"\xff\xfe{", "UTF-8"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_read_is_left_as_it_is(content, message):
    FILE.write_bytes(content)
    with pytest.raises(ek.ConfigError, match=message):
        forge_cases()
    assert FILE.read_bytes() == content


def test_a_byte_order_mark_and_crlf_change_nothing():
    forge_cases()
    clean = with_forged(create_quiz_suite(), FILE).cases[-1]
    FILE.write_bytes(b"\xef\xbb\xbf" + FILE.read_bytes().replace(b"\n", b"\r\n"))
    saved = with_forged(create_quiz_suite(), FILE).cases[-1]
    assert (saved.fingerprint(), saved.origin) == (clean.fingerprint(), clean.origin)


def test_a_directory_is_rejected():
    with pytest.raises(ek.ConfigError, match="Cannot read"):
        forge_cases(forged=".")
