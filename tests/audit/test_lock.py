import threading
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from evalkit.testing import assert_locked
from helpers.cases import ABOUT, make_case, make_grader, make_suite, write_files

LOCK = Path("evalkit.lock")
EVALS = """
from helpers.cases import make_case, ek
suite = ek.Suite("main", [make_case("a", ek.contains({word!r}))])
other = ek.Suite("other", [make_case("b")])
"""


def list_findings(given):
    return [(f.kind, f.subject) for f in ek.check(given, only="lock").findings]


def test_the_lock_is_sorted_with_one_line_for_each_id():
    a, b = make_case("a"), make_case("b", version=3)
    ek.lock(make_suite(b, a))
    episode, checks = a.fingerprint().digest, a.grader.fingerprint().digest
    assert LOCK.read_text().split("\n")[1:] == [
        "format = 1",
        "",
        '[suites."s"]',
        "revision = 2",
        "",
        '[suites."s".cases]',
        f'"a/v1" = "{episode}"',
        f'"b/v3" = "{episode}"',
        "",
        '[suites."s".graders]',
        f'"a.grader/v1" = "{checks}"',
        f'"b.grader/v1" = "{checks}"',
        "",
    ]
    assert ek.lock(make_suite(a, b)).changes == ()


def test_a_stored_trial_has_the_fingerprints_of_the_lock():
    ek.lock(make_suite())
    [trial] = ek.load_run(
        ek.run(make_suite(), lambda _turn: "ok", store="runs").id, store="runs"
    ).trials
    assert f'"c/v1" = "{trial.case.episode_fingerprint}"' in LOCK.read_text()
    assert f'"c.grader/v1" = "{trial.case.grader_fingerprint}"' in LOCK.read_text()


def test_a_missing_lock_is_a_finding():
    with pytest.raises(AssertionError, match=r"no-lock.*\n  Fix: Run `evalkit lock`"):
        assert_locked(make_suite())


def test_a_change_is_recorded_only_under_a_new_version():
    ek.lock(make_suite())
    before = LOCK.read_bytes()
    with pytest.raises(ek.LockRefused, match="episode of case c/v1 changed"):
        ek.lock(make_suite(make_case(prompt="Bye."), make_case("new")))
    assert LOCK.read_bytes() == before

    raised = make_suite(make_case(prompt="Bye.", version=2))
    assert list_findings(raised) == [("lock-outdated", "c/v2")]
    assert ek.lock(raised).changes == (("raised", "c/v2"),)
    assert_locked(raised)
    with pytest.raises(ek.LockRefused, match=r"went down from 2\.\n  Fix: Set version=3"):
        ek.lock(make_suite())


@pytest.mark.parametrize(
    ("amend", "refused"),
    [
        ("c", []),
        (["c/v1", "c.grader"], []),
        ("c/v1", ["c.grader/v1"]),
        (ek.GraderId("c", version=1), ["c/v1"]),
        ("d", ["c/v1", "c.grader/v1"]),
    ],
)
def test_amending_lets_through_only_what_it_names(amend, refused):
    ek.lock(make_suite(make_case(), make_case("d")))
    changed = make_suite(make_case("c", ek.contains("no"), prompt="Bye."), make_case("d"))
    if refused:
        with pytest.raises(ek.LockRefused) as raised:
            ek.lock(changed, amend=amend)
        assert [finding.subject for finding in raised.value.findings] == refused
    else:
        assert {verb for verb, _ in ek.lock(changed, amend=amend).changes} == {"amended"}
        assert_locked(changed)


def test_suites_share_a_lock_and_a_move_between_them_hides_no_change():
    first, second = (
        ek.Suite("one", [make_case("a"), make_case("b")]),
        ek.Suite('t"wo.é', [make_case("c")]),
    )
    ek.lock(first)
    ek.lock(second)
    assert list_findings(first) == list_findings(second) == list_findings([first, second]) == []
    assert ("unversioned-change", "b/v1") in list_findings(
        ek.Suite("three", [make_case("b", prompt="Bye.")])
    )
    shrunk = ek.Suite("one", [make_case("a")])
    assert list_findings(shrunk) == [("vanished", "b/v1"), ("vanished", "b.grader/v1")]
    assert {verb for verb, _ in ek.lock(shrunk).changes} == {"removed"}
    assert list_findings(shrunk) == list_findings(second) == []


def test_a_suite_that_leaves_the_configuration_has_been_removed(cli):
    config = 'suite = ["evals:suite", "evals:other"]'
    write_files(".", {"evals.py": EVALS.format(word="x"), "evalkit.toml": config})
    assert "2 cases and 2 graders, 4 changes" in cli("lock")[1]
    assert cli("check", "--only", "lock", "--suite", "evals:suite")[0] == 0
    write_files(".", {"evalkit.toml": 'suite = "evals:suite"'})
    code, output = cli("check", "--only", "lock")
    assert code == 1
    assert "case b/v1, which has vanished from suite 'other'" in output
    assert "removed b/v1" in cli("lock")[1]
    assert "other" not in LOCK.read_text()


def test_the_command_refuses_and_its_own_advice_works(cli):
    write_files(".", {"evals.py": EVALS.format(word="x")})
    cli("lock")
    write_files(".", {"evals.py": EVALS.format(word="yy")})
    code, output = cli("lock")
    assert code == 1
    assert "`evalkit lock --amend a.grader/v1`" in output
    code, output = cli("lock", "--amend", "a.gradr/v1")
    assert (code, "Did you mean 'a.grader/v1'?" in output) == (2, True)
    assert cli("lock", "--amend", "a.grader/v1")[0] == 0
    assert "no change" in cli("lock")[1]
    code, output = cli("check", "--only", "locks")
    assert (code, "Did you mean 'lock'?" in output) == (2, True)


def test_rows_need_no_new_version():
    def table(rows):
        return ek.CaseTable(
            ek.CaseId("t", version=1),
            ABOUT,
            list(rows),
            episode=ek.direct_episode,
            grader=lambda row: make_grader(ek.contains(row)),
        )

    assert ek.lock(table("ab")).changes == (("added", "g.grader/v1 in t"), ("added", "t/v1"))
    assert_locked(table("cba"))


def test_the_order_of_alternatives_does_not_count():
    def either(*words):
        return make_suite(make_case("c", ek.negate(ek.any_of(*map(ek.contains, words)))))

    ek.lock(either("a", "b"))
    assert list_findings(either("b", "a")) == []
    assert list_findings(either("a", "c")) == [("unversioned-change", "c.grader/v1")]


def test_what_a_fingerprint_cannot_cover_is_reported_and_does_not_change_it():
    def build():
        guard, typed = threading.Lock(), {}
        exec("short = lambda e: len(e.final.text) < 9", typed)
        free = ek.asserts("free", "It is free.", lambda _: not guard.locked())
        return make_suite(make_case("c", free, ek.asserts("short", "It is short.", typed["short"])))

    assert len(ek.lock(build()).notes) == 2
    notes = "\n".join(assert_locked(build()).notes)
    assert "c.grader/v1: 'guard' in <lambda>" in notes
    assert "has no source" in notes


def test_tests_find_the_lock_of_the_suites_project(monkeypatch, forget_user_modules):
    write_files("project", {"evalkit.toml": "", "nested.py": EVALS.format(word="x")})
    monkeypatch.syspath_prepend("project")
    ek.lock("nested:suite", lockfile="project/evalkit.lock")
    assert_locked("nested:suite")
    Path("project/evalkit.lock").rename("elsewhere.lock")
    assert list_findings("nested:suite") == [("no-lock", "evalkit.lock")]
    assert_locked("nested:suite", lockfile="elsewhere.lock")


def test_a_lock_saved_by_another_system_reads_the_same():
    ek.lock(make_suite())
    LOCK.write_bytes(b"\xef\xbb\xbf" + LOCK.read_bytes().replace(b"\n", b"\r\n"))
    assert_locked(make_suite())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"format = 2\nnew = 1", "has format 2.*Upgrade"),
        (b"", "format: Field required"),
        (b"format = 1\n<<<<<<< HEAD\n", "merge conflict"),
        (b"format = 1\nsuits = 1", "suits"),
        (b'format = 1\n[suites.s.cases]\nc = "0"', "suites.s.cases.c"),
        (b"{}", "line 1"),
        ("format = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_damaged_or_newer_lock_is_rejected_and_retained(content, message):
    LOCK.write_bytes(content)
    for call in (ek.lock, assert_locked):
        with pytest.raises(ek.ConfigError, match=message):
            call(make_suite())
    assert LOCK.read_bytes() == content


def test_invalid_arguments_are_rejected():
    with pytest.raises(ek.ConfigError, match="Cannot write"):
        ek.lock(make_suite(), lockfile="no/such/folder/evalkit.lock")
    with pytest.raises(ek.ConfigError, match="Cannot read"):
        ek.lock(make_suite(), lockfile=".")
    for wrong in ([], 3, [[make_case()]]):
        with pytest.raises(ek.ConfigError, match="suite"):
            ek.check(wrong)


def create_table(*, greeting="Hi", expected="ok", unused=1, default="a"):
    @attrs.frozen(slots=False)
    class Row:
        id: str = default
        WANTED = expected
        UNUSED = unused

        @property
        def prompt(self):
            return greeting

        def is_met(self, evidence):
            return self.WANTED in evidence.final.text

    return make_suite(
        ek.CaseTable(
            ek.CaseId("t", version=1),
            ABOUT,
            [Row()],
            episode=lambda row: ek.direct_episode(row.id + row.prompt),
            grader=lambda row: ek.one_response_grader(
                ek.GraderId("g", version=1), ABOUT, ek.asserts("met", "It is met.", row.is_met)
            ),
        )
    )


def test_a_table_is_locked_with_the_code_of_its_rows_that_it_uses():
    ek.lock(create_table())
    assert list_findings(create_table(unused=2, default="b")) == []
    assert list_findings(create_table(greeting="Ho")) == [("unversioned-change", "t/v1")]
    assert list_findings(create_table(expected="no")) == [
        ("unversioned-change", "g.grader/v1 in t")
    ]
