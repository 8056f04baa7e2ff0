import csv
import json
import shutil
from pathlib import Path

import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite, run_evalkit
from helpers.judges import create_verdict, format_answer

WORKER_EVALS = """
import evalkit as ek

check = ek.requires_judgment("kind", "The reply is kind.")
suite = ek.Suite("s", [ek.Case.from_prompt(f"c{n}", str(n), check) for n in range(40)])


def target(turn):
    return "gentle"


async def judge(request):
    return '{"criteria": [{"name": "kind", "reason": "See [1].", "outcome": "passed"}]}'
"""


def create_suite(count=100, criterion="The reply is kind."):
    check = ek.requires_judgment("kind", criterion)
    return make_suite(*(make_case(f"c{n}", check, prompt=str(n)) for n in range(count)))


def reply(turn):
    return ["gentle", "gentle", "sarcastic", "rude"][int(turn.text) % 4]


def create_judge(*failing_words):
    async def decide(request):
        is_failed = any(word in request.messages[-1].content for word in failing_words)
        return format_answer(
            create_verdict("kind", "failed" if is_failed else "passed", "JUDGE-REASON")
        )

    return ek.Judge(decide)


def create_run(count=100, agent=reply):
    return ek.run(create_suite(count), agent, judge=create_judge("rude"), store=".evalkit")


def read_rows(path="sample.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(rows, encoding="utf-8", delimiter=","):
    with Path("filled.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return "filled.csv"


def fill_sample(run, **options):
    Path("sample.csv").unlink(missing_ok=True)
    ek.export_label_sample(run, "sample.csv", **options)
    return [
        row | {"label": "passed" if "gentle" in row["transcript"] else "failed"}
        for row in read_rows()
    ]


def label_sample(run, source="person", **options):
    return ek.import_labels(write_rows(fill_sample(run, **options)), source=source)


def get_rate(run):
    [rate] = ek.summarize(run).judged_checks
    return rate


def test_the_sample_is_seeded_extensible_and_has_no_verdict():
    run = create_run()
    rows = fill_sample(run, size=40)
    text = Path("sample.csv").read_text(encoding="utf-8")
    assert not any(word in text for word in ("JUDGE-REASON", "passed", "failed"))
    assert fill_sample(run, size=10) == rows[:10]
    other_rows = fill_sample(run, size=40, seed=1)
    assert {row["transcript"] for row in other_rows} != {row["transcript"] for row in rows}
    label_sample(run, size=10)
    assert fill_sample(run, size=40) == rows[10:]
    with pytest.raises(ek.ConfigError, match="exists"):
        ek.export_label_sample(run, "sample.csv")


def test_reports_give_the_corrected_rate_also_without_transcripts(cli):
    run = create_run()
    assert "judge is uncalibrated" in cli("show")[1]
    label_sample(run, size=29)
    assert "uncalibrated: 29 of 30 labels" in cli("report")[1]
    label_sample(run, size=60)
    rate = get_rate(run)
    assert (rate.passed_count, rate.label_count) == (75, 60)
    assert rate.corrected_rate.low < 0.5 < rate.corrected_rate.high < 0.75
    ek.write_report(run, "r.md")
    ek.write_report(run, "r.json")
    assert "60 labels" in Path("r.md").read_text(encoding="utf-8")
    [encoded] = json.loads(Path("r.json").read_bytes())["summary"]["judged_checks"]
    assert encoded["corrected_rate"] == rate.corrected_rate._asdict()
    assert "60 labels" in cli("report", "r.json")[1]


def test_labels_of_a_model_are_never_used_as_those_of_a_person():
    run = create_run()
    label_sample(run, source="model")
    ek.export_labels(run, "labels.csv")
    assert ek.import_labels("labels.csv", source="person") == []
    assert get_rate(run).label_count == 0
    with pytest.raises(ek.ConfigError, match="no labels from a person"):
        ek.calibrate_run(run)
    assert len(ek.calibrate_run(run, source="model").labels) == 50


def test_selected_labels_give_no_corrected_rate():
    run = create_run(40)
    label_sample(run, source="model")
    for index in range(40):
        ek.add_label(run, f"c{index}", "kind", passed=True, source="person")
    ek.export_labels(run, "labels.csv")
    ek.import_labels("labels.csv")
    assert get_rate(run).label_count == 0
    run = create_run(200)
    rows = [row for row in fill_sample(run, size=200) if row["label"] == "passed"]
    ek.import_labels(write_rows(rows), source="person")
    assert get_rate(run).corrected_rate is None


def test_labels_of_unchanged_transcripts_give_a_changed_agent_no_corrected_rate():
    label_sample(create_run(), size=100)
    run = create_run(
        agent=lambda turn: reply(turn).replace("sarcastic", "mocking").replace("ru", "")
    )
    assert get_rate(run).corrected_rate is None


def test_a_skipped_row_widens_the_interval():
    run = create_run()
    rows = fill_sample(run)
    ek.import_labels(write_rows(rows[3:]), source="person")
    partial = get_rate(run)
    assert len(ek.import_labels(write_rows(rows), source="person")) == 3
    complete = get_rate(run).corrected_rate
    assert partial.label_count == 47
    assert partial.corrected_rate.high - partial.corrected_rate.low > complete.high - complete.low


def test_labels_survive_a_resume_a_regrade_and_a_prune():
    options = {"judge": create_judge("rude"), "store": ".evalkit"}
    stopped = ek.run(create_suite(), reply, fail_fast=True, concurrency=1, **options)
    label_count = len(label_sample(stopped))
    run = ek.run(create_suite(), reply, resume=stopped.id, **options)
    assert 0 < len(ek.calibrate_run(run).labels) == label_count < 100
    label_sample(run)
    regraded = ek.regrade(run, create_suite(), **options)
    assert get_rate(regraded) == get_rate(run)
    assert get_rate(regraded).label_count >= 50
    assert ek.prune_runs(keep=0) == [regraded.id]
    assert ek.prune_runs(keep=0, include_labelled=True) == [run.id]


def test_cells_stay_text_and_notes_round_trip():
    run = create_run(1, lambda turn: "=1+1;=2+2\n@x " + "é" * 40_000)
    note = "=SUM(A1);-1\n'quoted"
    ek.add_label(run, "c0", "kind", passed=False, source="person", note=note, labeller="007")
    ek.export_labels(run, "labels.csv")
    [row] = read_rows("labels.csv")
    assert (row["note"], row["labeller"]) == ("'=SUM(A1);'-1\n''quoted", "'007")
    assert ";'=2+2" in row["transcript"]
    assert max(map(len, row.values())) < 32_767
    assert "".join(row.values()).count("é") == 40_000
    assert ek.import_labels("labels.csv") == []


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-16", "\t"), ("utf-8-sig", ";")])
def test_files_are_read_as_spreadsheets_save_them(encoding, delimiter):
    rows = fill_sample(create_run(3))
    rows = [row | {"label": x} for row, x in zip(rows, ["TRUE", " Fail", ""], strict=True)]
    labels = ek.import_labels(write_rows(rows, encoding, delimiter), source="person")
    assert [label.passed for label in labels] == [True, False]


@pytest.mark.parametrize(
    ("change", "source", "message"),
    [
        ({"label": "maybe"}, "person", "line"),
        ({"id": "7"}, "person", "not a row id"),
        ({"id": "run:latest:0123456789abcdef:0"}, "person", "matches no transcript"),
        ({}, None, "--source"),
        ({}, "human", "source must be"),
    ],
)
def test_an_invalid_import_adds_nothing(change, source, message):
    run = create_run(2)
    first, second = fill_sample(run)
    with pytest.raises(ek.ConfigError, match=message):
        ek.import_labels(write_rows([first, second | change]), source=source)
    assert ek.export_labels(run, "labels.csv") == 0


def test_calibration_measures_and_compares_judges():
    run = create_run(40)
    label_sample(run)
    stored = ek.calibrate_run(run)
    assert (len(stored.false_passes), len(stored.false_failures), stored.calls) == (10, 0, 0)
    assert (stored.kappa, stored.exit_code) == (pytest.approx(0.5), 1)
    strict = ek.calibrate_run(run, create_judge("rude", "sarcastic"))
    assert (strict.kappa, strict.calls, strict.exit_code) == (1, 40, 0)
    comparison = ek.compare_judges(stored, strict)
    assert (comparison.only_first_count, comparison.only_second_count) == (0, 10)
    assert comparison.p_value == 2 / 2**10
    ek.add_label(run, "c2", "kind", passed=True, source="person")
    assert len(ek.calibrate_run(run).false_passes) == 9


def test_a_changed_criterion_has_no_labels_unless_it_is_reworded():
    label_sample(create_run(40))
    run = ek.regrade("latest", create_suite(40, "It is warm."), judge=create_judge("rude"))
    with pytest.raises(ek.ConfigError, match="--reworded"):
        ek.calibrate_run(run)
    assert len(ek.calibrate_run(run, reworded=True).labels) == 40
    assert get_rate(run).label_count == 0


def test_a_run_without_a_judge_can_be_labelled():
    run = ek.run(create_suite(8), reply, store=".evalkit")
    label_sample(run)
    assert ek.summarize(run).judged_checks == ()
    assert ek.calibrate_run(run, create_judge("rude")).agreement == 0.75


def test_a_selected_label_does_not_replace_a_sampled_one_in_the_corrected_rate():
    run = create_run(40)
    label_sample(run)
    rate = get_rate(run)
    ek.add_label(run, "c2", "kind", passed=True, source="person")
    assert get_rate(run) == rate
    assert ek.calibrate_run(run).agreement == 31 / 40
    ek.export_labels(run, "labels.csv")
    assert ek.import_labels("labels.csv") == []
    ek.write_report(run, "run.json")
    shutil.rmtree(".evalkit")
    ek.import_labels("labels.csv", run="run.json")
    assert ek.calibrate_run("run.json").agreement == 31 / 40
    ek.add_label("run.json", "c2", "kind", passed=False, source="person")
    ek.export_labels("run.json", "after.csv")
    assert [row["label"] for row in read_rows("after.csv")].count("passed") == 20


@pytest.mark.parametrize("transcripts", [True, False])
def test_a_json_report_keeps_its_corrected_rate_away_from_its_store(cli, transcripts):
    run = create_run()
    label_sample(run)
    rate = get_rate(run)
    ek.write_report(run, "run.json", transcripts=transcripts)
    shutil.rmtree(".evalkit")
    assert get_rate(ek.load_report("run.json")) == rate
    cli("report", "run.json", "--json", "copy.json", "--no-transcripts")
    assert "50 labels" in cli("report", "copy.json")[1]


def test_later_labels_replace_the_corrected_rate_of_a_json_report(cli):
    run = create_run()
    label_sample(run, size=30)
    ek.write_report(run, "run.json")
    label_sample(run, size=45)
    assert "45 labels" in cli("report", "run.json")[1]


def test_labels_apply_to_a_merge_of_shards_and_to_a_run_with_workers(cli):
    Path("evals.py").write_text(WORKER_EVALS)
    for shard in ("1/2", "2/2"):
        cli("run", "--judge", "evals:judge", "--shard", shard, "--json", f"{shard[0]}.json")
        label_sample("latest", size=40)
    assert "40 labels" in cli("merge", "1.json", "2.json")[1]
    result = run_evalkit("run", "--judge", "evals:judge", "--workers", 2)
    assert "40 labels" in result.stdout, result.stderr
