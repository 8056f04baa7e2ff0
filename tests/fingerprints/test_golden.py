"""Fingerprints never change between releases: lock files and stored runs hold them.

Each line of golden.txt is a digest and the expression that has it. Never edit a digest. To add a
line, write `? EXPRESSION` and run this file as a script, which fills in each `?`.
"""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.fingerprints.digest import compute_fingerprint, use_legacy_digests

GOLDEN_PATH = Path(__file__).with_name("golden.txt")
LINES = GOLDEN_PATH.read_text(encoding="utf-8").splitlines()
GOLDEN_DIGESTS = {
    expression: digest
    for line in LINES
    if line and not line.startswith("#")
    for digest, expression in [line.split(" ", 1)]
}
# The digests of these now cover more. Their golden values are those that older locks hold.
EXTENDED_EXPRESSIONS = {"reads_frozen_rules", "create_case(world=FROZEN_RULES)"}
SAMPLES = runpy.run_path(str(GOLDEN_PATH.with_name("golden_samples.py")), run_name="golden_samples")


def compute_digest(expression):
    value = eval(expression, dict(SAMPLES))
    if isinstance(value, ek.Case):
        value = value.fingerprint()
    return value.digest if hasattr(value, "digest") else compute_fingerprint(value).digest


def find_builders():
    """Public functions that return a check or an episode."""
    for name in ek.__all__:
        if inspect.isfunction(function := getattr(ek, name)):
            source = inspect.getsource(function)
            if re.search(r"\) -> \"?(Check|Episode)\b", source):
                yield name


@pytest.mark.parametrize("expression", GOLDEN_DIGESTS)
def test_the_fingerprint_has_its_golden_value(expression):
    if expression not in EXTENDED_EXPRESSIONS:
        assert compute_digest(expression) == GOLDEN_DIGESTS[expression]
    with use_legacy_digests():
        assert compute_digest(expression) == GOLDEN_DIGESTS[expression]


def test_every_public_check_and_episode_has_a_golden_value():
    builders = set(find_builders())
    assert {"contains", "declines", "direct_episode"} <= builders
    covered = {name for text in GOLDEN_DIGESTS for name in re.findall(r"^ek\.(\w+)\(", text)}
    assert builders - covered == set(), "Add a line to golden.txt for each of these."


if __name__ == "__main__":
    filled = [
        f"{compute_digest(line[2:])}{line[1:]}" if line[:1] == "?" else line for line in LINES
    ]
    GOLDEN_PATH.write_text("\n".join(filled) + "\n", encoding="utf-8")
