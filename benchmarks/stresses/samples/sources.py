"""A project's files, and what the gate reads."""

from functools import partial
from pathlib import Path

from evalkit.audit.lockfile import read_lock
from evalkit.config import parse_config
from evalkit.gate import change, edits, junit
from evalkit.gate.test_integrity import source_tests
from evalkit.harden.case_file import read_case_file
from stresses.samples import Parser, create_file_reader

_CONFIG = b'suite = "a:b"\ntags = ["x"]\nrepeats = 3\ntimeout = 1.5\n[gate]\nmax_lines = 4\n'
_LOCK = b'format = 1\n[suites."a"]\nconfigured = true\n[suites."a".cases]\n"n/v1" = "ab12"\n'
_GRADING = {"expected": "x", "checks": [{"kind": "contains", "value": "x"}], "failing": {}}
_FORGED = {"name": "a", "dimension": "d", "round": 1, "parent": "p", "author": "m", "prompt": "Hi"}
_JUNIT = b"""<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="s">
<testcase classname="a" name="b[1]"><failure message="no">x</failure></testcase>
<testcase classname="test" name="c"><skipped type="todo"/></testcase></testsuite></testsuites>"""
_DIFF = b"""diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1,3 +1,3 @@ def f():
 a\n-b\n+c\n d\n@@ -9 +9,2 @@\n-e\n\\ No newline at end of file\n+f\n+g\n"""
_PYTHON = b"""class TestA:\n    @mark.skipif(\n        x, reason="y")\n    def test_a(self):
        '''Doc.'''\n        with raises(E):\n            f(1)  # no\n        assert f(2) == 3\n"""
_SCRIPT = b"""describe("a", () => {\n  /* no */ it.skip(`b ${c}`, async () => {
    if (false) {\n      expect(f(/x"/)).toBe(2);\n    }\n  });\n  test('c', () => {});\n});\n"""


def list_parsers():
    forged = {"format": 1, "cases": [_FORGED | {"grading": _GRADING | {"passing": {"text": "x"}}}]}
    return {
        "config": Parser(_CONFIG, lambda raw: parse_config({"evalkit.toml": raw}.get)),
        "lock file": Parser(_LOCK, create_file_reader("a.lock", read_lock)),
        "forged cases": Parser(forged, create_file_reader("f.json", read_case_file)),
        # These are what the gate reports as a test report that it cannot read.
        "JUnit": Parser(
            _JUNIT,
            create_file_reader("a.xml", _read_junit),
            (SyntaxError, ValueError, RecursionError),
        ),
        "diff": Parser(_DIFF, _read_diff, ()),
        "Python tests": Parser(_PYTHON, partial(_read_tests, "test_a.py"), ()),
        "JavaScript tests": Parser(_SCRIPT, partial(_read_tests, "a.test.js"), ()),
    }


def _read_junit(path):
    return [(test.function, test.is_file) for test in junit.read_report(path, Path.cwd())]


def _read_diff(raw):
    for patch in change.split_file_patches(raw.decode(errors="replace")):
        list(edits.parse_edits(change.extract_hunks(patch)))


def _read_tests(path, raw):
    for test in source_tests.parse_source_tests(path, raw.decode(errors="replace")):
        test.list_assertions(())
