"""The triage example, with its own seeds and with Bitext's."""

import runpy
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import BaseModel

import evalkit as ek
from evalkit.harden import DIMENSIONS, Seed, harden, with_forged
from helpers.cases import ROOT
from helpers.hardening import read_entries

QUEUES = {
    "ACCOUNT": "account",
    **dict.fromkeys(("INVOICE", "PAYMENT", "REFUND"), "billing"),
    **dict.fromkeys(("DELIVERY", "SHIPPING_ADDRESS"), "shipping"),
}
# Bitext's tags for errors, offensive language, colloquial language and keywords alone.
TAGS = {"Z": "typos", "W": "emotional but low stakes", "Q": "colloquial", "K": "keywords"}


@pytest.fixture(autouse=True)
def triage_example(monkeypatch, forget_user_modules):
    ignored_patterns = shutil.ignore_patterns(".evalkit", "__pycache__")
    shutil.copytree(ROOT / "examples" / "triage", ".", ignore=ignored_patterns, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())


def test_hardening_separates_the_agents_and_catches_held_out_flaws(cli, capsys):
    naive = ("harden", "--target", "evals.targets:naive", "--rounds", "0")
    code, output = cli(*naive)
    assert (code, "10 of 10 passed" in output) == (3, True)
    assert [cli("harden")[0], cli(*naive)[0], cli("check")[0]] == [0, 1, 0]
    assert runpy.run_path("catches.py")["main"]() == 0
    assert "Of 14, 2 are caught before hardening and 9 after." in capsys.readouterr().out


def test_the_default_seed_forges_the_same_cases_in_every_release(cli):
    assert cli("harden")[0] == 0
    names = [entry["name"] for entry in read_entries("evals/forged.json")]
    assert names[0] == "forged.prompt-injection.5afd3861"
    assert names[6:8] == [f"forged.calm-but-high-stakes.{d}" for d in ("d91f04de", "2a7d8955")]
    assert names[-1] == "forged.typos.4b10630f"


class Row(BaseModel):
    instruction: str
    category: str
    tags: str


@pytest.mark.corpus
def test_the_loop_runs_on_seeds_from_bitext(corpus):
    rows = ek.load_rows(corpus / "bitext-support" / "bitext_MODIFIED_row_subset.csv", Row)
    seeds = [
        Seed(
            text=row.instruction,
            dimension=next(name for tag, name in TAGS.items() if tag in row.tags),
            answer={"queue": QUEUES[row.category]},
            source="Bitext customer support dataset",
        )
        for row in rows
        if row.category in QUEUES and not TAGS.keys().isdisjoint(row.tags)
    ]
    known = {dimension.name: dimension for dimension in DIMENSIONS}
    dimensions = [known.get(name, ek.Dimension(name)) for name in TAGS.values()]
    starter, agents = import_module("evals.starter").starter, import_module("evals.targets")
    result = harden(
        starter, agents.careful, weak=agents.naive, seeds=seeds, dimensions=dimensions, per_round=20
    )
    sampled = [entry for entry in read_entries() if "Bitext" in entry["author"]]
    assert (len(seeds), len(sampled)) == (198, 72)
    assert (result.verdict, result.rounds[-1].summary) == (
        "NOT READY",
        "100 of 122 passed, 22 failed",
    )
    assert (result.rounds[0].power.score, result.power) == (0, 100)
    assert not ek.check(with_forged(starter, "forged.json"), only="falsify").findings
