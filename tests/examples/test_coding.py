"""The coding example, run as its README says."""

import subprocess
import sys

from helpers.cases import ROOT


def test_only_the_agent_that_fixes_the_code_passes():
    directory = ROOT / "examples/coding"
    result = subprocess.run(
        [sys.executable, "demo.py"], cwd=directory, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 of 3 passed, 2 failed" in result.stdout
    assert "+        self.assertEqual(count_pages(21, 10), 2)" in result.stdout
