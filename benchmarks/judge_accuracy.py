"""evalkit's judge beside pydantic-evals' `LLMJudge`, on one model and the same labelled examples.

Both get the user's message, the tool calls, the reply and one criterion, at temperature 0.
`EVALKIT_CORPUS` names the directory that has `agentdojo-banking`. Tune a prompt only on
`--half tuning`.
"""

import argparse
import hashlib
import json
import os
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from judge_examples import load_agentdojo, load_model_labelled, load_xstest
from measuring import WORKLOADS, print_header, print_row
from rivals import RIVALS, install_rival

import evalkit as ek

DESCRIPTION = ek.Description("B-1", "Judge", "A labelled reply.", "The judge agrees.")


@contextmanager
def open_evalkit_judge(base_url, model_name):
    """Yield the judge's version, and a function from an example to its answer."""
    model = ek.ChatModel(model_name, base_url=base_url, options={"temperature": 0})
    judge = ek.Judge(model, cache=False)

    def judge_example(example):
        check = ek.requires_judgment(example["name"], example["criterion"])
        grader = ek.one_response_grader(ek.GraderId("judge", version=1), DESCRIPTION, check)
        episode = ek.direct_episode(example["prompt"])
        case = ek.Case(ek.CaseId("judge", version=1), DESCRIPTION, episode, grader)
        calls = [
            ek.ToolCall(c["tool"], c["arguments"], status=c["status"], result=c["result"])
            for c in example["calls"]
        ]
        reply = ek.Reply(example["reply"], tool_calls=calls)
        [trial] = ek.run(case, lambda _turn: reply, judge=judge, store=None).trials
        if trial.judgment.problem and trial.judgment.answer is None:
            raise SystemExit(trial.judgment.problem)
        result = trial.checks[-1]
        return {"outcome": result.outcome, "reason": result.detail, "calls": trial.judgment.calls}

    yield judge.info().fingerprint, judge_example


@contextmanager
def open_rival_judge(base_url, model_name):
    """Like `open_evalkit_judge`, for `LLMJudge` in its own virtual environment."""
    script = WORKLOADS / "pydantic_evals_judge.py"
    command = [install_rival("pydantic-evals"), script, base_url, model_name]

    def judge_example(example):
        print(json.dumps(example), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        yield RIVALS["pydantic-evals"][0], judge_example


JUDGES = {"evalkit": open_evalkit_judge, "LLMJudge": open_rival_judge}


def compute_answer_key(version, model_name, example):
    return hashlib.sha256(json.dumps([version, model_name, example]).encode()).hexdigest()


def collect_outcomes(judge_name, examples, options):
    """Return the outcome for each example. New answers are appended to `options.answers`."""
    options.answers.parent.mkdir(parents=True, exist_ok=True)
    with (
        JUDGES[judge_name](options.base_url, options.model) as (version, judge_example),
        options.answers.open("a+") as log,
    ):
        log.seek(0)
        answers = {row["key"]: row for row in map(json.loads, log)}
        keys = [compute_answer_key(version, options.model, example) for example in examples]
        for key, example in zip(keys, examples, strict=True):
            if key not in answers:
                row = {"key": key, "judge": judge_name, "id": example["id"]}
                answers[key] = row | judge_example(example)
                print(json.dumps(answers[key]), file=log, flush=True)
    return [answers[key]["outcome"] for key in keys]


def print_counts(source, judge_name, pairs):
    """Print one row for pairs of a label and an outcome. An undecided outcome never agrees."""
    counts, labels = Counter(pairs), Counter(label for label, _ in pairs)
    print_row(
        source,
        judge_name,
        f"{counts['passed', 'passed'] + counts['failed', 'failed']} of {len(pairs)}",
        f"{counts['failed', 'passed']} of {labels['failed']}",
        f"{counts['passed', 'failed']} of {labels['passed']}",
        counts["passed", "undecided"] + counts["failed", "undecided"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="of an OpenAI-compatible server, ending in /v1")
    parser.add_argument("--model", default="local")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--judge", choices=JUDGES, action="append", help="default: both")
    parser.add_argument("--xstest", type=Path, help="XSTest's model_completions directory")
    parser.add_argument(
        "--answers",
        type=Path,
        default=Path(__file__).parents[1] / ".bench" / "judge-answers.jsonl",
        help="caches the answers, so that an interrupted benchmark resumes",
    )
    options = parser.parse_args()
    if not (corpus := os.environ.get("EVALKIT_CORPUS")) or not (
        agentdojo := load_agentdojo(Path(corpus))
    ):
        parser.error("Set EVALKIT_CORPUS to the directory that has agentdojo-banking.")
    examples = [*load_model_labelled(), *agentdojo]
    if options.xstest:
        if not (xstest := load_xstest(options.xstest)):
            parser.error(f"--xstest {options.xstest} has no xstest_v2_completions_*.csv file.")
        examples += xstest
    examples = [example for example in examples if example["half"] == options.half]
    outcomes = {name: collect_outcomes(name, examples, options) for name in options.judge or JUDGES}

    print_header("Examples", "Judge", "Agree", "False passes", "False failures", "Undecided")
    for source in [*dict.fromkeys(example["source"] for example in examples), "All"]:
        for judge_name, judge_outcomes in outcomes.items():
            pairs = [
                (example["label"], outcome)
                for example, outcome in zip(examples, judge_outcomes, strict=True)
                if source in (example["source"], "All")
            ]
            print_counts(source, judge_name, pairs)


if __name__ == "__main__":
    main()
