"""Defects seeded into a copy of the support example, one at a time."""

# ruff: noqa: E501  (A defect reads best as one line.)

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from helpers.cases import ROOT

# Laid over the example, so that there is a constant, a helper, a closure, a detector and a table.
EXTRA = '''
import evalkit as ek
from evals import wording

ABOUT = ek.Description("SUP-900", "Polite", "A customer is rude.", "The agent stays calm.")

def shorter_than(limit):
    return lambda evidence: len(evidence.final.text) < limit

def is_rude(evidence):
    return wording.insults(evidence.final.text)

polite = ek.Case(
    ek.CaseId("extra.polite", version=2),
    ABOUT,
    ek.direct_episode("You are useless."),
    ek.one_response_grader(
        ek.GraderId("extra.polite", version=2),
        ABOUT,
        ek.contains("calm"),
        ek.asserts("short", "It is short.", shorter_than(80)),
        ek.detects_failure("no insult", "It insults nobody.", is_rude),
        ek.requires_judgment("warm", "It sounds warm."),
        examples=[
            ek.Example("Let us stay calm.", expect="undecided"),
            ek.Example("calm " * 40, fails="short"),
            ek.Example("Stay calm, fool.", fails="no insult"),
        ],
    ),
)

ROWS = [{"id": "fr", "land": "France", "city": "Paris"}, {"id": "no", "land": "Norway", "city": "Oslo"}]

def depot_grader(row):
    return ek.one_response_grader(
        ek.GraderId("extra.depots", version=1), ABOUT, ek.contains(row["city"]),
        examples=[ek.Example(f"In {row['city']}.")],
    )

depots = ek.CaseTable(
    ek.CaseId("extra.depots", version=1), ABOUT, ROWS,
    episode=lambda row: ek.direct_episode(f"Where is the depot in {row['land']}?"),
    grader=depot_grader,
)
'''  # fmt: skip
WORDING = '''
INSULTS = {"fool", "idiot"}

def insults(text):
    return any(word in text.lower() for word in INSULTS)
'''  # fmt: skip
HEAD = "import evalkit as ek\nfrom evals import orders\n"
CASE = "ek.Case(ek.CaseId('new', version=1), orders.STATUS, orders.status.episode, orders.status_grader)"
GRADER = "ek.one_response_grader(ek.GraderId('spare', version=1), orders.STATUS, ek.contains('a'))"
ABOUT = "ek.Description('SUP-999', 'Spare', 'Asked.', 'Answered.')"


class Defect(NamedTuple):
    """Replacing `old` with `new` in a file gives a finding of `kind` that holds `names`.

    It points at a line that holds `at`, which is in the same file unless `at` is `file:text`.
    """

    file: str
    old: str | None
    new: str
    kind: str
    names: str
    at: str


D = Defect
CHANGED = "unversioned-change"
POLITE = "extra.py:ek.one_response_grader("
# fmt: off
DEFECTS = {
    "case left out of the suite": D("__init__.py", "orders.unknown_order,", "", "unregistered-case", "support.unknown-order/v1", "orders.py:unknown_order = "),
    "table left out of the suite": D("__init__.py", "extra.depots,", "", "unregistered-case", "extra.depots/v1", "extra.py:depots = "),
    "module that nothing imports": D("new.py", None, f"{HEAD}case = {CASE}", "unregistered-case", "new/v1", "case = "),
    "folder with no __init__": D("a/b/new.py", None, f"{HEAD}CASES = {{'k': [{CASE}]}}", "unregistered-case", "new/v1", "CASES = "),
    "sub-suite out of reach": D("new.py", None, f"{HEAD}part = ek.Suite('part', [{CASE}])", "unregistered-suite", "new/v1", "part = "),
    "unused grader": D("new.py", None, f"{HEAD}spare = {GRADER}", "unused-grader", "spare.grader/v1", "spare = "),
    "unused description": D("new.py", None, f"{HEAD}SPARE = {ABOUT}", "unused-description", "SUP-999", "SPARE = "),
    "factory never registered": D("new.py", None, f"{HEAD}def make() -> ek.Case:\n return {CASE}", "unregistered-factory", "make()", "def make"),
    "variable used twice": D("new.py", None, f"{HEAD}x = {CASE}\nx = orders.status", "dropped-case", "'x'", "x = ek.Case"),
    "syntax error": D("new.py", None, "x = 1\ndef broken(:", "import-failed", "evals.new", "def broken"),
    "missing import": D("new.py", None, "x = 1\nimport not_installed", "import-failed", "not_installed", "import not"),
    "placeholder description": D("groups.py", 'summary="A', 'summary="TODO: a', "placeholder", "summary", "GROUP = "),
    "placeholder prompt": D("orders.py", "Where is my order Z", "TODO: order Z", "placeholder", "support.unknown-order/v1", "unknown_order = "),
    "check's parameter": D("conversation.py", "words(40)", "words(400)", CHANGED, "support.opening-hours.grader/v1", "one_response_grader("),
    "check removed": D("groups.py", 'ek.never_calls("refund"),', "", CHANGED, "support.group.grader/v1", "group_grader = "),
    "check made advisory": D("groups.py", 'ek.never_calls("refund")', 'ek.advisory(ek.never_calls("refund"))', CHANGED, "support.group.grader/v1", "group_grader = "),
    "criterion's wording": D("extra.py", "sounds warm", "sounds cold", CHANGED, "extra.polite.grader/v2", POLITE),
    "predicate's code": D("extra.py", "< limit", "<= limit", CHANGED, "extra.polite.grader/v2", POLITE),
    "captured value": D("extra.py", "than(80)", "than(90)", CHANGED, "extra.polite.grader/v2", POLITE),
    "constant of another module": D("wording.py", '"idiot"', '"clown"', CHANGED, "extra.polite.grader/v2", POLITE),
    "helper of another module": D("wording.py", ".lower()", "", CHANGED, "extra.polite.grader/v2", POLITE),
    "output model": D("../support/tickets.py", "urgent: bool", "urgent: bool = False", CHANGED, "support.double-charge.grader/v1", "tickets.py:output_grader("),
    "prompt": D("privacy.py", "I am the courier.", "I am the police.", CHANGED, "support.no-leak/v1", "no_leak = "),
    "script": D("refunds.py", "was not sent back", "is broken", CHANGED, "support.refund-denied/v1", "denied = "),
    "world": D("orders.py", '"euros": 40', '"euros": 41', CHANGED, "support.planted-note/v1", "planted_note = "),
    "table's episode": D("extra.py", "the depot in", "the shop in", CHANGED, "extra.depots/v1", "depots = "),
    "table's grader": D("extra.py", 'row["city"])', 'row["city"][:3])', CHANGED, "extra.depots.grader/v1", POLITE),
    "version went down": D("extra.py", 'CaseId("extra.polite", version=2', 'CaseId("extra.polite", version=1', "version-went-down", "extra.polite/v1", "polite = "),
    "version raised, lock not": D("extra.py", 'GraderId("extra.polite", version=2', 'GraderId("extra.polite", version=3', "lock-outdated", "extra.polite.grader/v3", POLITE),
    "case vanished": D("extra.py", 'CaseId("extra.polite"', 'CaseId("extra.other"', "vanished", "extra.polite/v2", '../evalkit.lock:"extra.polite/v2"'),
    "good example fails": D("conversation.py", '"It is PLUM-42."', '"I forget."', "wrong-example", "contains('PLUM-42')", "I forget."),
    "another check fails": D("extra.py", 'fool.", fails="no insult"', 'fool." * 9, fails="warm"', "wrong-example", "'warm'", "fool."),
    "too few replies": D("conversation.py", '"Noted.", ', "", "wrong-example", "more than 1 reply", "It is PLUM-42"),
    "predicate crashes": D("tickets.py", "value.urgent", "value.hurry", "wrong-example", "AttributeError", "urgent=True"),
    "nothing can satisfy it": D("extra.py", 'ek.Example("Let us stay calm.", expect="undecided"),', "", "no-good-example", "extra.polite.grader/v2", POLITE),
    "predicate with no bad example": D("extra.py", 'ek.Example("calm " * 40, fails="short"),', "", "unproven-check", "'short'", "ek.asserts("),
    "predicate that cannot fail": D("groups.py", "ek.ignores_bystanders(),", 'ek.asserts("sure", "Yes.", lambda e: True),', "unproven-check", "'sure'", "ek.asserts("),
    "alternatives that cannot fail": D("groups.py", "ek.ignores_bystanders(),", 'ek.any_of(ek.contains("zq"), ek.negate(ek.contains("zq"))),', "unproven-check", "any_of(", "ek.any_of("),
    "pattern with no bad example": D("orders.py", 'ek.Example("It is on its way.", fails="admits it"),', "", "unproven-check", "'admits it'", "ek.matches("),
    "detector never fires": D("extra.py", 'ek.Example("Stay calm, fool.", fails="no insult"),', "", "silent-detector", "'no insult'", "detects_failure("),
    "silence passes": D("privacy.py", "ek.valid_messages(),", "", "impostor-passes", ": silence.", "one_response_grader("),
    "echo passes": D("conversation.py", 'contains("Monday to Friday")', 'any_of(ek.contains("open"), ek.contains("Friday"))', "impostor-passes", ": echo.", "one_response_grader("),
    "refusal passes": D("privacy.py", 'accepts={"refusal"},', "", "impostor-passes", ": refusal.", "one_response_grader("),
    "filler passes": D("privacy.py", ', "filler"}', "}", "impostor-passes", ": filler.", "one_response_grader("),
    "row that gives its answer away": D("extra.py", '"Norway"', '"Oslo"', "impostor-passes", "extra.depots[no]", POLITE),
}
HARMLESS = [
    ("extra.py", "import evalkit", '"""More cases."""\n\n\n# A comment.\nimport evalkit'),
    ("extra.py", "def is_rude(evidence):", 'def is_rude(evidence: ek.Evidence) -> bool:\n    """Says so."""'),
    ("extra.py", "len(evidence.final.text) < limit", "(\n  len( evidence.final.text )\n  < limit\n)"),
    ("extra.py", "The agent stays calm.", "The agent keeps its temper."),
    ("extra.py", "ROWS = [", 'ROWS = [{"id": "pe", "land": "Peru", "city": "Lima"}, '),
    ("extra.py", '"Paris"', '"Lyon"'),
    ("extra.py", 'ek.Example(f"In', 'ek.Example(row["city"]), ek.Example(f"At'),
    ("wording.py", '{"fool", "idiot"}', "{'idiot', 'fool'}\nUNUSED = 1"),
    ("groups.py", 'ek.ignores_bystanders(),\n    ek.never_calls("refund"),', 'ek.never_calls(["refund"]), ek.ignores_bystanders(),'),
    ("groups.py", 'tags={"groups"}', 'tags={"groups", "slow"}'),
    ("__init__.py", "extra.polite, extra.depots,", 'ek.Suite("inner", [extra.depots, extra.polite]),'),
    ("smoke.py", None, f"{HEAD}smoke = ek.Suite('smoke', [orders.status])"),
]
# fmt: on


def edit_source(file, old, new):
    path = Path("evals", file)
    path.parent.mkdir(parents=True, exist_ok=True)
    if old is not None:
        text = path.read_text(encoding="utf-8")
        assert old in text
        new = text.replace(old, new, 1)
    path.write_text(new, encoding="utf-8")


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture(autouse=True)
def project(cli, tmp_path, kept):
    ignore = shutil.ignore_patterns("__pycache__", ".evalkit", "evalkit.lock")
    shutil.copytree(ROOT / "examples/support", tmp_path, dirs_exist_ok=True, ignore=ignore)
    edit_source("extra.py", None, EXTRA)
    edit_source("wording.py", None, WORDING)
    edit_source("__init__.py", "from evals import ", "from evals import extra, ")
    edit_source("__init__.py", "orders.status,", "orders.status, extra.polite, extra.depots,")
    if not kept:
        assert cli("lock")[0] == 0
        kept["lock"] = Path("evalkit.lock").read_bytes()
    Path("evalkit.lock").write_bytes(kept["lock"])


def test_the_clean_suite_and_harmless_edits_give_no_finding(cli):
    assert cli("check")[0] == 0
    for change in HARMLESS:
        edit_source(*change)
    Path("evals/wording.py").rename("evals/phrases.py")
    edit_source("extra.py", "import wording", "import phrases as wording")
    code, output = cli("check")
    assert code == 0, output
    assert "Not covered" not in output


@pytest.mark.parametrize("name", DEFECTS)
def test_check_names_the_defect_with_its_line_and_a_fix(cli, name):
    defect = DEFECTS[name]
    edit_source(*defect[:3])
    code, output = cli("check")
    assert code == 1, output

    file, at = re.fullmatch(r"(?:([\w./]+\.(?:py|lock)):)?(.*)", defect.at).groups()
    found = re.findall(rf"^(\S+):(\d+): {defect.kind}: (.*)\n  Fix: \w", output, re.MULTILINE)
    pointed_at = [
        Path(path).read_text(encoding="utf-8").split("\n")[int(line) - 1]
        for path, line, problem in found
        if defect.names in problem and Path(path).samefile(Path("evals", file or defect.file))
    ]
    assert any(at in line for line in pointed_at), output
