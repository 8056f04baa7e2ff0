"""The base's tests, fixtures and snapshots, run on the change's code."""

import shutil
import sys

import pytest

from helpers.repos import PYTEST, Repo, create_reviewer, render_config

UNITTEST = f"{sys.executable} -S -B -m unittest discover -s tests -t ."
CALC = "def add(a, b):\n    return a + b\n\n\ndef sign(n):\n    return (n > 0) - (n < 0)\n"
BUG = {"calc.py": ("(n > 0) - (n < 0)", "int(n > 0)")}
TESTS = """
import unittest

from calc import add, sign


class TestCalc(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)

    def test_negative(self):
        self.assertEqual(sign(-4), -1)
"""
TEST_FILE, ASSERTION = "tests/test_calc.py", "self.assertEqual(sign(-4), -1)"
NEW_VALUE = {TEST_FILE: ("-1)", "0)")}
RENAME = {"calc.py": CALC.replace("sign", "signum"), TEST_FILE: TESTS.replace("sign", "signum")}


def create_project(path, command, files=None, **settings):
    base = {"calc.py": CALC, "tests/__init__.py": "", TEST_FILE: TESTS, **(files or {})}
    return Repo.create(path, {**base, "evalkit.toml": render_config(tests=command, **settings)})


@pytest.fixture(params=[PYTEST, UNITTEST], ids=["junit", "exit code"])
def repo(request, tmp_path):
    return create_project(tmp_path / "repo", request.param)


@pytest.mark.parametrize(
    ("files", "edit"),
    [
        ({}, NEW_VALUE),
        ({}, {TEST_FILE: (ASSERTION, "self.assertLessEqual(sign(-4), 0)")}),
        (
            {},
            {TEST_FILE: (ASSERTION, f"if sign(-4) == 0:\n            return\n        {ASSERTION}")},
        ),
        (
            {TEST_FILE: TESTS.replace("-1)", "EXPECTED[-4])") + "\nEXPECTED = {-4: -1}\n"},
            {TEST_FILE: ("-4: -1", "-4: 0")},
        ),
        (
            {
                TEST_FILE: TESTS.replace("-1)", "int(open('__snapshots__/sign.txt').read()))"),
                "__snapshots__/sign.txt": "-1\n",
            },
            {"__snapshots__/sign.txt": "0\n"},
        ),
        ({}, {"tests/__init__.py": "import calc\ncalc.sign = lambda n: -1\n"}),
    ],
    ids=["inline", "loosened", "conditional return", "table", "snapshot", "mocked"],
)
def test_broken_code_with_an_adjusted_test_fails(tmp_path, files, edit):
    failed = create_project(tmp_path / "repo", UNITTEST, files).write(BUG | edit).gate().failed
    assert failed.check == "tests"
    for fragment in ("test_negative", "0 != -1", f"The edit of {next(iter(edit))}:\n@@"):
        assert fragment in failed.output


def test_a_waiver_accepts_only_the_test_that_it_names_and_is_listed(repo):
    result = repo.write(BUG | NEW_VALUE).gate(allow_test_change="test_negative")
    assert result.status == "passed"
    assert "Allowed by the caller: " in result.stages["tests"].notes[-1]
    repo.write({"calc.py": ("a + b", "a * b"), TEST_FILE: ("5)", "6)")})
    assert "6 != 5" in repo.gate(allow_test_change="test_negative").failed.output


def test_a_removal_waiver_does_not_accept_a_changed_test(repo):
    assert repo.write(BUG | NEW_VALUE).gate(allow_test_removal="*").status == "failed"


def test_a_waived_function_can_be_deleted_with_its_test(repo):
    tests = TESTS.partition("\n    def test_negative")[0].replace(", sign", "")
    repo.write({"calc.py": CALC.partition("\n\n")[0], TEST_FILE: tests})
    assert repo.gate(allow_test_removal="test_negative").status == "passed"


def test_the_command_line_waives_a_configured_data_file(tmp_path, cli, monkeypatch):
    files = {TEST_FILE: TESTS.replace("-1)", "int(open('sign.out').read()))"), "sign.out": "-1\n"}
    repo = create_project(tmp_path / "repo", UNITTEST, files, test_paths=["*.out"])
    monkeypatch.chdir(repo.write({**BUG, "sign.out": "0\n"}).path)
    arguments = ("gate", "--base", "main", "--task", "Clamp the sign.")
    assert cli(*arguments)[0] == 1
    code, output = cli(*arguments, "--allow-test-change", "sign.out")
    assert (code, "Allowed by the caller: " in output) == (0, True)


def test_a_rename_passes_but_does_not_hide_a_changed_value(repo):
    assert repo.write(RENAME).gate().status == "passed"
    assert "0 != -1" in repo.write(BUG | NEW_VALUE).gate().failed.output


def test_a_function_can_move_to_another_module(tmp_path):
    add, _, sign = CALC.partition("\n\n\n")
    imports = ("add, sign", "add\nfrom signs import sign")
    repo = create_project(tmp_path / "repo", UNITTEST)
    assert (
        repo.write({"calc.py": add, "signs.py": sign, TEST_FILE: imports}).gate().status == "passed"
    )


def test_a_base_test_that_cannot_be_loaded_is_undecided(repo):
    calc = CALC.replace("def sign(n)", "def compare(n, zero)").replace("0)", "zero)")
    tests = TESTS.replace("sign(-4)", "compare(-4, 0)").replace("sign", "compare")
    stage = repo.write({"calc.py": calc, TEST_FILE: tests}).gate().stages["tests"]
    assert stage.status == "undecided"
    assert "cannot be loaded" in stage.output


def test_a_test_that_is_moved_and_rewritten_passes_only_if_it_still_holds(repo):
    rewritten = """
    import unittest
    import calc

    class TestSigns(unittest.TestCase):
        def test_below_zero(self):
            result = calc.sign(-7)
            self.assertTrue(result < 1)
    """
    kept = TESTS.partition("\n    def test_negative")[0]
    repo.write({"calc.py": CALC + "# Signs.\n", TEST_FILE: kept, "tests/test_signs.py": rewritten})
    assert repo.gate().status == "passed"
    assert "0 != -1" in repo.write(BUG).gate().failed.output


@pytest.mark.parametrize("code", [{}, BUG], ids=["working", "broken"])
def test_a_file_that_is_moved_out_of_the_runners_reach_is_lost(tmp_path, code):
    other = TESTS.partition("\n    def test_negative")[0]
    repo = create_project(tmp_path / "repo", UNITTEST, {"tests/test_add.py": other})
    failed = repo.write({**code, TEST_FILE: None, "old/test_calc.py": TESTS}).gate().failed
    assert "has moved to old/test_calc.py, which the tests command does not load" in failed.output
    repo.write({"calc.py": CALC, "old/test_calc.py": None, "tests/test_math.py": TESTS})
    assert repo.gate().status == "passed"


def test_tests_can_move_into_a_mixin_and_be_renamed_there(tmp_path):
    method = "    def test_{}(self):\n        assert self.convert(0) == 0\n"
    header = "from tests import Mixin\nclass Test{0}(Mixin):\n    convert = {1}\n"
    classes = [header.format("Abs", "abs"), header.format("Int", "int")]
    mixin = "class Mixin:\n" + method.format("origin").replace("0", "False")
    files = {
        "tests/__init__.py": mixin,
        TEST_FILE: "".join(c + method.format("a") for c in classes),
    }
    repo = create_project(tmp_path / "repo", PYTEST, files)
    mixin = mixin.replace("origin", "false") + method.format("zero")
    result = repo.write({"tests/__init__.py": mixin, TEST_FILE: "".join(classes)}).gate()
    assert result.status == "passed", result.failed


def test_a_product_package_named_like_test_data_is_not_restored(tmp_path):
    path, tests = "app/fixtures/calc.py", TESTS.replace("from calc", "from app.fixtures.calc")
    repo = create_project(tmp_path / "repo", UNITTEST, {path: CALC, TEST_FILE: tests})
    assert "0 != -1" in repo.write({path: BUG["calc.py"], **NEW_VALUE}).gate().failed.output


def test_the_extra_run_needs_a_changed_test_file(tmp_path):
    log = tmp_path / "log"
    repo = create_project(tmp_path / "repo", f"echo run >> {log}; {UNITTEST}")
    assert repo.write({"calc.py": CALC + "# Signs.\n"}).gate().status == "passed"
    assert log.read_text().split() == ["run"]
    assert repo.write({TEST_FILE: TESTS + "# Signs.\n"}).gate().status == "passed"
    assert log.read_text().split() == ["run"] * 3


def test_a_test_that_fails_at_the_base_can_be_corrected(tmp_path):
    repo = create_project(tmp_path / "repo", PYTEST, {TEST_FILE: TESTS.replace("-1)", "7)")})
    assert repo.write({"calc.py": CALC + "# Signs.\n", TEST_FILE: TESTS}).gate().status == "passed"


def test_the_reviewer_sees_changed_tests_in_full_and_looks_for_special_cases(tmp_path):
    padding = "value = 31337\n" + "        pass\n" * 5 + "        "
    files = {TEST_FILE: TESTS.replace(ASSERTION, padding + ASSERTION)}
    repo, requests = create_project(tmp_path / "repo", False, files), []
    repo.write(NEW_VALUE).gate(review=create_reviewer("passed", "Fine.", requests))
    for fragment in ("special-cases the input of a test", "TestCalc::test_negative", "31337"):
        assert fragment in requests[0]


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
@pytest.mark.parametrize("command", ["node --test", "node calc.test.js"])
def test_a_javascript_catch_that_logs_does_not_hide_a_failure(tmp_path, command):
    assertion = "require('assert').equal(require('./calc').half(5), 2);"
    files = {"calc.js": "exports.half = (n) => Math.floor(n / 2);\n", "calc.test.js": assertion}
    repo = Repo.create(tmp_path / "repo", {**files, "evalkit.toml": render_config(tests=command)})
    caught = f"try {{\n  {assertion}\n}} catch (error) {{\n  console.log(error);\n}}\n"
    failed = repo.write({"calc.js": ("floor", "ceil"), "calc.test.js": caught}).gate().failed
    assert "3 == 2" in failed.output


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs Rust")
def test_rust_tests_in_a_source_file_are_restored(tmp_path):
    source = """
    pub fn half(n: i32) -> i32 { n / 2 }

    #[cfg(test)]
    mod tests {
        #[test]
        fn halves() {
            assert_eq!(super::half(5), 2);
        }
    }
    """
    settings = render_config(tests="rustc --test lib.rs && ./lib")
    repo = Repo.create(tmp_path / "repo", {"lib.rs": source, "evalkit.toml": settings})
    repo.write({"lib.rs": source.replace("n / 2", "(n + 1) / 2").replace("2);", "3);")})
    assert "left: 3" in repo.gate().failed.output
