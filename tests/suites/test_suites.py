import attrs
import pytest

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_grader, make_suite

OTHER = ek.Description("T-2", "Another", "Something else.", "Another answer.")
ID = ek.CaseId("c", version=1)
ONE = make_case("one")


def create_described_case(description, name):
    check = ek.one_response_grader(ek.GraderId(name, version=1), description, ek.contains("a"))
    return ek.Case(ek.CaseId(name, version=1), description, ek.direct_episode("Hi"), check)


def create_table(rows, **options):
    options.setdefault("grader", lambda row: make_grader(ek.contains(row["want"])))
    episode = lambda row: ek.direct_episode(row["ask"])  # noqa: E731
    return ek.CaseTable(ek.CaseId("t", version=1), ABOUT, rows, episode=episode, **options)


ROWS = [{"n": "007", "ask": "a", "want": "a"}, {"n": "8", "ask": "b", "want": "c"}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ek.Suite("s", []), "test nothing"),
        (lambda: ek.Suite("s", [[ONE]]), r"Unpack a list"),
        (lambda: ek.Suite("s", [make_case]), "Call it"),
        (lambda: make_suite(ONE, ek.Suite("inner", [ONE])), "registered twice"),
        (lambda: make_suite(ONE, make_case("one", version=2)), "Two cases are named one"),
        (lambda: make_suite(make_case("t"), create_table(ROWS)), "Two cases are named t"),
        (
            lambda: make_suite(ONE, create_described_case(attrs.evolve(ABOUT, name="X"), "x")),
            "scenario id T-1",
        ),
        (
            lambda: make_suite(ONE, attrs.evolve(make_case("one", ek.contains("z")), id=ID)),
            "Two different graders",
        ),
        (lambda: ek.Case(ID, OTHER, ek.direct_episode("a"), ONE.grader), "written for T-1"),
        (
            lambda: ek.Case(ID, ABOUT, ek.multi_turn_episode("a", "b"), ONE.grader),
            "needs ek.two_response_grader",
        ),
        (
            lambda: ek.Case(
                ID,
                ABOUT,
                ek.workflow_episode({}, output=int),
                ek.output_grader(ONE.grader.id, ABOUT, str, ek.contains("a")),
            ),
            "same output model",
        ),
        (lambda: ek.Case("c", ABOUT, ONE.episode, ONE.grader), "ek.CaseId"),
        (lambda: make_case(timeout=0), "above 0"),
        (lambda: create_table([]), "no rows"),
        (lambda: create_table("rows.csv"), "load_rows"),
        (lambda: create_table(ROWS[0]), "list of rows, not a dict"),
        (
            lambda: create_table(ROWS, key=lambda row: row["x"]),
            "key of row 1 of table t/v1: KeyError",
        ),
        (lambda: create_table(ROWS * 2, key="n"), "Rows 1 and 3"),
        (lambda: create_table(ROWS, key="asc"), "Did you mean 'ask'"),
        (lambda: create_table(ROWS, key=lambda row: ""), "Row 1"),
        (lambda: create_table([{"id": 5, "ask": "a"}]), "Row '5' of table t/v1: KeyError"),
    ],
)
def test_inconsistent_arguments_are_rejected_at_construction(make, message):
    with pytest.raises(ek.ConfigError, match=message):
        make()


def test_a_table_runs_a_case_for_each_row():
    rows = create_table(ROWS, key="n", tags=lambda row: row["ask"], world=lambda row: row["ask"])
    run = ek.run(rows, ek.Target("w", lambda world: lambda turn: world))
    assert [(str(t.case_id), t.status, t.case.tags) for t in run.trials] == [
        ("t[007]/v1", "passed", {"a"}),
        ("t[8]/v1", "failed", {"b"}),
    ]


def test_default_keys_survive_reordering_and_distinguish_identical_rows():
    def list_keys(rows):
        return [case.id.key for case in create_table(rows).cases]

    assert list_keys(ROWS) == list_keys(ROWS[::-1])[::-1]
    assert len(set(list_keys(ROWS * 2))) == 4


SUITE = make_suite(
    make_case("a.one", tags={"fast", "safety"}),
    make_case("a.one-more", tags="fast"),
    ek.Suite(
        "inner", [make_case("b.two", tags="slow"), make_case("b.live", tags="slow", opt_in=True)]
    ),
    create_table(ROWS, key="n"),
)


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, "a.one a.one-more b.two t[007] t[8]"),
        ({"tags": ["safety", "slow"]}, "a.one b.two"),
        ({"tags": "fast", "exclude_tags": "safety"}, "a.one-more"),
        ({"cases": "a.one"}, "a.one"),
        ({"cases": ["t[8]/v1", "a."]}, "a.one a.one-more t[8]"),
        ({"cases": "t"}, "t[007] t[8]"),
        ({"cases": "b.*"}, "b.two"),
        ({"cases": "b.live"}, "b.live"),
        ({"tags": "slow", "allow_opt_in": True}, "b.two b.live"),
        ({"limit": 2}, "a.one a.one-more"),
    ],
)
def test_selection(options, keys):
    assert " ".join(case.id.key for case in ek.select(SUITE, **options)) == keys


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": "fsat"}, "Did you mean 'fast'"),
        ({"exclude_tags": "slo"}, "Did you mean 'slow'"),
        ({"cases": "b.tow"}, "Did you mean 'b.two'"),
        ({"cases": "."}, "defined in"),
        ({"cases": "b.l"}, "only 1 opt-in case"),
        ({"cases": "a.", "tags": "slow"}, "No case meets"),
        ({"seed": 1}, "--sample"),
        ({"limit": 0}, "1 or more"),
    ],
)
def test_a_selection_of_nothing_is_an_error(options, message):
    with pytest.raises(ek.ConfigError, match=message):
        ek.select(SUITE, **options)


def test_a_sample_depends_on_the_seed_and_not_on_the_order():
    cases = [make_case(f"c{n}") for n in range(40)]

    def select_sample(members, seed):
        return set(ek.select(make_suite(*members), sample=5, seed=seed))

    assert len(select_sample(cases, 1)) == 5
    assert select_sample(cases, 1) == select_sample(cases[::-1], 1) != select_sample(cases, 2)


def test_a_directory_does_not_hide_the_cases_that_have_its_name_as_a_prefix(tmp_path):
    (tmp_path / "safety").mkdir()
    inside = make_case("inside", module_file=str(tmp_path / "safety" / "cases.py"))
    expected_keys = ek.select(make_suite(inside, make_case("safety.outside"), ONE), cases="safety")
    assert [case.id.key for case in expected_keys] == ["inside", "safety.outside"]
