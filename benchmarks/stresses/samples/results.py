"""Stores, JSON reports and label files."""

import io
import json
import shutil
from functools import partial
from pathlib import Path

import evalkit as ek
from evalkit.reports.export import stream_report
from evalkit.reports.listing import render_runs
from evalkit.reports.terminal import render_run, render_trials
from helpers.cases import ROOT, make_case, make_suite
from helpers.judges import pass_all_criteria
from helpers.shops import SHOP, WORLD
from stresses.samples import Parser, create_file_reader
from stresses.samples.protocols import IMAGE
from stresses.store_kills import fill_labels


def list_parsers():
    run = _store_run("store")
    ek.export_label_sample(run, "labels.csv", store="store")
    fill_labels(Path("labels.csv"), "passed")
    ek.import_labels("labels.csv", source="person", store="store")
    ek.write_report(ek.load_run(store="store"), "run.json")
    shutil.copytree("store", "labelled")
    parsers = {"label CSV": Parser(Path("labels.csv").read_bytes(), _read_labels)}
    released = ROOT / "tests/formats/1"
    for version, store, report in (
        (1, released, released / "report.json"),
        (2, Path("store"), Path("run.json")),
    ):
        read_store = create_file_reader("runs.sqlite", _display_store)
        content = (store / "runs.sqlite").read_bytes()
        parsers[f"store {version}"] = Parser(content, read_store, ek.EvalkitError, fixed=True)
        read_report = create_file_reader("r.json", lambda path: display_run(ek.load_report(path)))
        parsers[f"report {version}"] = Parser(json.loads(report.read_bytes()), read_report)
    return parsers


def display_run(run):
    """Render `run` in each format: input that is accepted must also be displayable."""
    render_run(run, full=True)
    list(render_trials(run.trials))
    for format in ("json", "junit", "markdown", "html"):
        stream_report(run, io.StringIO(), format, transcripts=True, baseline=None)


def _store_run(store):
    """Return a run with a verdict, a score, an attachment, a tool fault and a state change."""

    def agent(turn):
        turn.tools.execute(ek.ToolCall("refund", {"order_id": "7"}))
        return ek.Reply("ok", attachments=[IMAGE], usage=ek.Usage(3, 4, 0.5))

    checks = (
        ek.requires_judgment("kind", "It is kind."),
        ek.measures_score("length", lambda evidence: len(evidence.final.text)),
    )
    options = {"world": WORLD, "environment": SHOP}
    faults = [ek.ToolFault("refund", error="Gateway timeout", executes=True)]
    suite = make_suite(
        make_case("a", *checks, faults=faults, **options),
        make_case("b", *checks, ek.preserves_state(), **options),
    )
    judge, thresholds = ek.Judge(pass_all_criteria), [ek.Threshold("length", minimum=1)]
    return ek.run(suite, agent, judge=judge, thresholds=thresholds, store=store)


def _read_labels(raw):
    import_labels = partial(ek.import_labels, source="person", store="labelled")
    if create_file_reader("labels.csv", import_labels)(raw):
        Path("exported.csv").unlink(missing_ok=True)
        ek.export_labels("latest", "exported.csv", store="labelled")


def _display_store(path):
    try:
        render_runs(ek.list_runs(store=path.parent))
        display_run(ek.load_run(store=path.parent))
    finally:
        for side_file in path.parent.glob(f"{path.name}-*"):
            side_file.unlink()
