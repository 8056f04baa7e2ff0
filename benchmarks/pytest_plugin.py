"""The pytest plugin beside as many empty parametrized tests, as whole processes.

python benchmarks/pytest_plugin.py [CASE_COUNT ...]
"""

import sys
import tempfile
from pathlib import Path

from measuring import measure, print_header, print_row

CASE_COUNTS = (10_000, 100_000)
MODULES = {
    "test_empty.py": """
import os

import pytest

@pytest.mark.parametrize("index", range(int(os.environ["CASES"])))
def test_empty(index):
    pass
""",
    "test_suite.py": """
import os

import evalkit as ek
from evalkit.testing import suite_tests

ABOUT = ek.Description("B-1", "Capital", "A capital is asked for.", "The agent names it.")
CHECKS = ek.contains("Paris"), ek.at_most_words(60), ek.valid_messages()
grader = ek.one_response_grader(ek.GraderId("capital", version=1), ABOUT, *CHECKS)
cases = [
    ek.Case(ek.CaseId(f"c{n}", version=1), ABOUT, ek.direct_episode(f"Question {n}?"), grader)
    for n in range(int(os.environ["CASES"]))
]

async def agent(turn):
    return f"The answer to {turn.text} is Paris."

test_suite = suite_tests(ek.Suite("bench", cases), agent)
""",
}


def measure_module(name, case_count, *flags):
    # Other installed plugins add the same time to both, which would lower the ratio.
    pytest = sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", *flags
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, name).write_text(MODULES[name])
        result = measure(pytest, cwd=directory, CASES=case_count)
    assert f"{case_count} passed" in result.output, result.output
    return result


def main():
    measure_module("test_suite.py", 1, "-p", "evalkit")  # This writes the bytecode cache.
    print_header("Tests", "Empty tests", "evalkit", "Ratio of time", "Ratio of memory")
    for case_count in map(int, sys.argv[1:] or CASE_COUNTS):
        empty = measure_module("test_empty.py", case_count)
        suite = measure_module("test_suite.py", case_count, "-p", "evalkit")
        print_row(
            f"{case_count:,}",
            *(f"{result.seconds:.1f} s, {result.megabytes:.0f} MB" for result in (empty, suite)),
            f"{suite.seconds / empty.seconds:.2f}",
            f"{suite.megabytes / empty.megabytes:.2f}",
        )


if __name__ == "__main__":
    main()
