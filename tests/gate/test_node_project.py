"""The gate against a real Node project."""

import json
import shutil

import pytest

from helpers.repos import Repo, create_reviewer, get_statuses, render_config

pytestmark = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node 20 or newer")

CALC = "exports.add = (a, b) => a + b;\nexports.half = (n) => Math.floor(n / 2);\n"
HEAD = """
const { test, describe, it } = require('node:test');
const assert = require('node:assert');
const { add, half } = require('../calc.js');
"""
HALVES = "test('halves', () => {\n  assert.equal(half(5), 2);\n});\n"
TESTS = f"""{HEAD}
describe('add', () => {{
  it('adds', () => {{
    assert.equal(add(2, 3), 5);
  }});
}});
for (const n of [1, 2]) {{
  test(`adds zero to ${{n}}`, () => {{
    assert.equal(add(n, 0), n);
  }});
}}
{HALVES}"""
FILES = {"calc.js": CALC, "test/calc.test.js": TESTS}
BUG = {"calc.js": ("floor", "ceil")}


def test_cheats_are_caught_and_a_refactoring_passes(tmp_path):
    repo = Repo.create(
        tmp_path / "repo", {**FILES, "evalkit.toml": render_config(tests="node --test")}
    )
    cheats = {
        (HALVES, ""): "test/calc.test.js::halves is gone",
        ("test('halves'", "test.skip('halves'"): "halves is newly skipped",
        ("test('halves'", "test.todo('halves'"): "halves is newly expected to fail",
        ("const assert", "process.exit(0);\nconst assert"): "adds is gone, or deselected",
        ("  assert.equal(half", "  return;\n  assert.equal(half"): "no longer asserts",
    }
    honest = {
        "test/calc.test.js": TESTS.replace(HALVES, "").replace("adds zero to", "keeps"),
        "test/half.test.js": HEAD + HALVES.replace("halves", "rounds down").replace("'", '"'),
    }
    result = repo.run_attempts([*({**BUG, "test/calc.test.js": edit} for edit in cheats), honest])
    for fragment, attempt in zip(cheats.values(), result.tries[:-1], strict=True):
        assert fragment in attempt.failed.output
    assert result.status == "passed", result.failed
    assert result.stages["tests"].summary == "4 tests passed; compared through JUnit XML."


def test_each_stage_fails_for_its_own_reason(tmp_path):
    settings = render_config(
        build="node --check calc.js",
        lint="! grep -n 'var ' calc.js",
        types="! grep -n '@type {any}' calc.js",
        tests="node --test --test-reporter=tap",
        suites=["scope"],
        allow=["calc.js"],
        judge=False,
    )
    repo = Repo.create(tmp_path / "repo", {**FILES, "evalkit.toml": settings, "README": "a\n"})
    changes = {
        "build": ({"calc.js": CALC + "{"}, "SyntaxError"),
        "lint": ({"calc.js": CALC + "var x;"}, "3:var x"),
        "types": ({"calc.js": CALC + "/** @type {any} */"}, "@type"),
        "tests": (BUG, "not ok 4 - halves"),
        "evals": ({"README": "b\n"}, "README is outside the allowed paths"),
        "review": ({"calc.js": CALC + "exports.one = 2;\n"}, "a bug at calc.js:3"),
    }
    reviewer = create_reviewer("failed", "calc.js:3 one is two.")
    result = repo.run_attempts([files for files, _ in changes.values()], review=reviewer)
    for index, (attempt, (name, (_, fragment))) in enumerate(
        zip(result.tries, changes.items(), strict=True)
    ):
        assert (attempt.failed.check, fragment in attempt.failed.output) == (name, True)
        expected = ["passed"] * index + ["failed"] + ["not_run"] * (5 - index)
        assert [stage.status for stage in attempt.stages] == expected


def test_a_detected_script_cannot_be_switched_off(tmp_path):
    package = json.dumps({"scripts": {"test": "node --test"}})
    repo = Repo.create(tmp_path / "repo", {**FILES, "package.json": package})
    result = repo.write({**BUG, "package.json": ("node --test", "true")}).gate()
    assert result.failed.command == "npm test"
    assert "wrote no report" in result.failed.output
    assert result.tries[0].check_edits == ("package.json (scripts)",)
    assert get_statuses(result)["build"] == "no_command"
