"""`accepts={"silence"}` changes the grade of a blank reply, so the lock records it."""

import re
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_grader, make_suite

LOCK = Path("evalkit.lock")


def create_case_suite(accepts):
    return make_suite(attrs.evolve(make_case(), grader=make_grader(ek.omits("x"), accepts=accepts)))


def create_table_suite(accepts):
    table = ek.CaseTable(
        ek.CaseId("c", version=1),
        ABOUT,
        ["a", "b"],
        key=str,
        episode=ek.direct_episode,
        grader=lambda row: ek.one_response_grader(
            ek.GraderId("g", version=1), ABOUT, ek.omits("x"), accepts=accepts if row == "a" else ()
        ),
    )
    return make_suite(table)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_findings(audited_suite):
    return [finding.kind for finding in ek.check(audited_suite, only="lock").findings]


@pytest.mark.parametrize("create_suite", [create_case_suite, create_table_suite])
@pytest.mark.parametrize(("before", "after"), [((), {"silence"}), ({"silence"}, ())])
def test_accepting_silence_needs_a_new_version(create_suite, before, after):
    ek.lock(create_suite(before))
    assert list_findings(create_suite({*before, "echo"})) == []
    assert list_findings(create_suite(after)) == ["unversioned-change"]
    with pytest.raises(ek.LockRefused):
        ek.lock(create_suite(after))


@pytest.mark.parametrize("create_suite", [create_case_suite, create_table_suite])
def test_an_older_lock_passes_and_is_updated(create_suite):
    ek.lock(create_suite(()))
    LOCK.write_text(re.sub(r"revision = \d+\n", "", LOCK.read_text()))
    audit = ek.check(create_suite({"silence"}), only="lock")
    assert not audit.findings
    assert "Run `evalkit lock` once" in audit.notes[0]
    assert [verb for verb, _ in ek.lock(create_suite({"silence"})).changes] == ["updated"]
    assert list_findings(create_suite(())) == ["unversioned-change"]
