"""The retrieval example: every trial passes, and `compare` catches the degraded retriever."""

from helpers.cases import ROOT


def test_compare_catches_the_degraded_retriever(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "examples/rag")
    store = ["--store", str(tmp_path / "store")]
    targets = ["--target", "evals.targets:bm25", "--target", "evals.targets:degraded"]
    code, output = cli("run", *targets, *store)
    assert code == 0, output
    code, output = cli(
        "compare", "latest", "--old-target", "bm25", "--new-target", "degraded", *store
    )
    assert code == 1, output
    assert "fell from 0.8839 to 0.7546" in output
