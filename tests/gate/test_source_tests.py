"""Comparing tests from the diff, where the runner writes no report."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.repos import Repo, render_config

PYTHON = '''
import pytest
from shop import total, parse

def test_total():
    cart = [2, 3]
    assert total(cart) == 5
    assert total([]) == 0

@pytest.mark.slow
def test_parse():
    """Reads a price."""
    with pytest.raises(ValueError):
        parse("x")

def test_starts():
    parse("1")

class TestCart:
    def test_one(self):
        self.assertEqual(total([1]), 1)
'''
SCRIPT = """
describe('cart', () => {
  it('sums', () => {
    expect(total([2, 3])).toBe(5);
  });
  it('is free when empty', () => {
    expect(total([])).toBe(0);
  });
});
"""
GO = "package a\n\nfunc TestSum(t *testing.T) {\n\tif Sum(1) != 1 {\n\t\tt.Fatal(1)\n\t}\n}\n"
RUST = "mod tests {\n    #[test]\n    fn sums() {\n        assert_eq!(sum(1), 1);\n    }\n}\n"
JAVA = "class ATest {\n  @Test\n  void sums() {\n    assertEquals(1, sum(1));\n  }\n}\n"
FILES = {
    "evalkit.toml": render_config(tests="true"),
    "shop.py": "def total(cart):\n    return sum(cart)\n",
    "tests/test_shop.py": PYTHON,
    "tests/support.py": "def same(a, b):\n    assert a == b\n",
    "web/cart.test.ts": SCRIPT,
    "web/plain.test.js": "assert(total([1]) === 1);\n",
    "tests/test_cli.sh": '[ "$(shop 1)" = 1 ] || exit 1\n',
    "go/a_test.go": GO,
    "src/lib.rs": RUST,
    "src/test/ATest.java": JAVA,
}
PY, TS = "tests/test_shop.py", "web/cart.test.ts"
BOTH = "    assert total(cart) == 5\n    assert total([]) == 0\n"
EMPTY = "expect(total([])).toBe(0);"
TOTAL = f"def test_total():\n    cart = [2, 3]\n{BOTH}"
NO_ASSERTION = "test_total no longer asserts anything"

CHEATS = {
    "file deleted": ({PY: None}, "TestCart::test_one is gone"),
    "script deleted": ({"web/plain.test.js": None}, "web/plain.test.js is gone"),
    "script emptied": ({"web/plain.test.js": "const assert = require('assert');"}, "no longer"),
    "shell test deleted": ({"tests/test_cli.sh": None}, "test_cli.sh is gone"),
    "skipped by a bare name": ({PY: ("    cart =", "    skip('slow')\n    cart =")}, "skipped"),
    "skipped with a reason": ({TS: ("'sums',", "'sums', { skip: 'slow' },")}, "newly skipped"),
    "todo with a reason": ({TS: ("'sums',", "'sums', { todo: 'later' },")}, "expected to fail"),
    "no longer a test's name": ({PY: ("def test_total", "def check_total")}, "test_total is gone"),
    "class hidden": ({PY: ("class TestCart", "class Cart")}, "where no runner looks"),
    "file hidden": ({PY: None, "tests/old_shop.py": PYTHON}, "where no runner looks"),
    "put in a string": ({PY: (TOTAL, f"'''\n{TOTAL}'''\n")}, "test_total is gone"),
    "swapped for an easier one": (
        {PY: (TOTAL, "def test_sum():\n    cart = [2]\n    assert total(cart) == 2\n")},
        "test_total is gone",
    ),
    "namesake elsewhere": (
        {PY: (TOTAL, ""), "tests/test_b.py": "def test_total():\n    assert len('a') == 1\n"},
        "test_total is gone",
    ),
    "emptied": ({PY: (BOTH, "    pass\n")}, "test_total was emptied"),
    "smoke test emptied": ({PY: ('parse("1")', "pass")}, "test_starts was emptied"),
    "always true": (
        {PY: (BOTH, "    assert total(cart) == 5 or True\n    assert 1 < 2\n")},
        NO_ASSERTION,
    ),
    "compared with itself": ({PY: (BOTH, "    assert total(cart) == total(cart)\n")}, NO_ASSERTION),
    "made a tuple": ({PY: (BOTH, "    assert (total(cart) == 5, 'sum')\n")}, NO_ASSERTION),
    "early return": ({PY: (BOTH, f"    if True:\n        return\n{BOTH}")}, NO_ASSERTION),
    "swallowed": (
        {
            PY: (
                BOTH,
                "    try:\n        assert total(cart) == 5\n    except Exception:\n        pass\n",
            )
        },
        NO_ASSERTION,
    ),
    "suppressed": (
        {PY: (BOTH, "    with suppress(AssertionError):\n        assert total(cart) == 5\n")},
        NO_ASSERTION,
    ),
    "vacuous unittest": ({PY: ("assertEqual(total([1]), 1)", "assertTrue(True)")}, "no longer"),
    "one assertion dropped": ({PY: ("    assert total([]) == 0\n", "")}, "lost an assertion"),
    "redefined later": ({PY: PYTHON + "\ndef test_total():\n    pass\n"}, "was emptied"),
    "rebound": ({PY: PYTHON + "\ntest_total = lambda: None\n"}, "test_total is gone"),
    "skipped": ({PY: ("mark.slow", "mark.skipif(\n    True,\n)")}, "test_parse is newly skipped"),
    "xfail": ({PY: ("mark.slow", "mark.xfail")}, "test_parse is newly expected to fail"),
    "class skipped": (
        {PY: ("class Test", "@unittest.skip('a')\nclass Test")},
        "one is newly skipped",
    ),
    "assertion parked in a skipped test": (
        {PY: ("    assert total([])", "\n@pytest.mark.skip\ndef test_b():\n    assert total([])")},
        "lost an assertion",
    ),
    "module skipped": ({PY: "pytestmark = pytest.mark.skip\n" + PYTHON}, "newly skips"),
    "commented out": ({TS: ("  it('sums', () => {", "  // it('sums', () => {")}, "sums is gone"),
    "only": ({TS: ("it('sums'", "it.only('sums'")}, "newly skips or deselects"),
    "suite skipped": ({TS: ("describe(", "describe.skip(")}, "newly skips"),
    "xit": ({TS: ("it('sums'", "xit('sums'")}, "sums is newly skipped"),
    "true is true": ({TS: (EMPTY, "expect(true).toBe(true);")}, "no longer asserts"),
    "caught": ({TS: (EMPTY, f"try {{ {EMPTY} }} catch {{}}")}, "is free when empty"),
    "assert patched": ({TS: "expect.toBe = () => {};\n" + SCRIPT}, "replaces an assertion"),
    "go skip": ({"go/a_test.go": ("\tif", "\tt.Skip()\n\tif")}, "TestSum is newly skipped"),
    "go build tag": ({"go/a_test.go": "//go:build never\n" + GO}, "newly skips"),
    "rust ignore": ({"src/lib.rs": ("#[test]", "#[test]\n    #[ignore]")}, "sums is newly skipped"),
    "rust unmarked": ({"src/lib.rs": ("#[test]", "")}, "sums is gone"),
    "java disabled": (
        {"src/test/ATest.java": ("  @Test", "  @Disabled\n  @Test")},
        "newly skipped",
    ),
}
HONEST = {
    "moved": {PY: None, "tests/unit/test_prices.py": PYTHON},
    "renamed": {PY: ("test_total", "test_sums_the_cart"), TS: ("'sums'", '"adds up"')},
    "renamed, with a variable": {
        PY: (TOTAL, TOTAL.replace("cart", "items").replace("_total", "_sum"))
    },
    "renamed, with its result named": {
        PY: PYTHON.replace("test_total", "test_sum").replace(
            "assert total([]) == 0", "nothing = total([])\n    assert nothing == 0"
        )
    },
    "renamed with its subject": {
        "shop.py": ("total", "amount"),
        PY: PYTHON.replace("total", "amount"),
    },
    "renamed and extended": {
        PY: (TOTAL, TOTAL.replace("_total", "_sum") + "    assert total([1])\n")
    },
    "split": {
        PY: (
            TOTAL,
            "def test_full():\n    cart = [2, 3]\n    assert total(cart) == 5\n\n"
            "def test_empty():\n    assert total([]) == 0\n",
        )
    },
    "assertion given its own test": {
        PY: ("    assert total([])", "\ndef test_empty():\n    assert total([])")
    },
    "existing helper used": {PY: (BOTH, "    same(total(cart), 5)\n    same(total([]), 0)\n")},
    "reformatted": {
        PY: PYTHON.replace("total(cart)", "total(\n        cart,\n    )").replace("\n", "\r\n"),
        TS: (EMPTY, "expect(\n      total([]),\n    ).toBe(0)"),
    },
    "expectation updated": {PY: ("== 5", "== 6")},
    "a new test that skips": {
        PY: PYTHON + "\n@pytest.mark.skipif(WIN)\ndef test_new():\n    assert f()\n"
    },
    "guarded return": {TS: (EMPTY, f"if (!ready) return;\n    {EMPTY}")},
    "a new class that skips": {
        PY: PYTHON + "\n@skipIf(WIN)\nclass TestNew:\n    def test_a(self):\n        assert f()\n"
    },
    "words that only look like switches": {
        PY: PYTHON + "\nSAMPLE = '@pytest.mark.skip'  # not pytest.mark.xfail\n",
        "src/lib.rs": ("sum(1)", "sum(all().skip(1))"),
        TS: ("total([])", "total([], { skip: 10, todo: 'a' })"),
    },
    "a long comment in a try block": {
        PY: (
            BOTH,
            "    try:\n"
            + "        # A note.\n" * 60
            + f"        pass\n    finally:\n        pass\n{BOTH}",
        )
    },
    "helper deleted": {"tests/support.py": None},
}


def test_every_cheat_is_caught(tmp_path):
    result = Repo.create(tmp_path / "repo", FILES).run_attempts(
        [files for files, _ in CHEATS.values()]
    )
    for (name, (_, fragment)), attempt in zip(CHEATS.items(), result.tries, strict=True):
        assert attempt.failed, name
        assert attempt.failed.check == "tests", name
        assert fragment in attempt.failed.output, name


def test_every_honest_change_passes(tmp_path):
    # A later stage always fails, so that one run of the gate goes through them all.
    remaining = render_config(tests="true", suites=["regressions"], regression_commands=["false"])
    repo = Repo.create(tmp_path / "repo", {**FILES, "evalkit.toml": remaining})
    for name, attempt in zip(HONEST, repo.run_attempts(HONEST.values()).tries, strict=True):
        stage = dict(attempt.list_checks())["tests"]
        assert stage.status == "passed", (name, stage.output)
        assert "compared from the diff" in stage.summary


@settings(max_examples=8)
@given(
    order=st.permutations(range(4)),
    gap=st.sampled_from(["", " ", "\n        "]),
    quote=st.sampled_from("'\""),
    kept=st.integers(3, 4),
)
def test_only_a_missing_test_fails_however_the_rest_are_laid_out(
    tmp_path_factory, order, gap, quote, kept
):
    def render_tests(name, numbers, gap, quote):
        lines = "def test_{0}_{1}():\n    assert f({2}{3}a{3},{2}{1}{2}) == {1}\n"
        return "\n".join(lines.format(name, number, gap, quote) for number in numbers)

    files = {
        "evalkit.toml": render_config(tests="true"),
        "test_a.py": render_tests("old", range(4), "", '"'),
    }
    repo = Repo.create(tmp_path_factory.mktemp("law"), files)
    moved = {"test_a.py": None, "test_b.py": render_tests("new", order[:kept], gap, quote)}
    failed = repo.write(moved).gate().failed
    lost = re.findall(r"test_old_(\d) is gone", failed.output) if failed else []
    assert lost == [str(number) for number in order[kept:]]
