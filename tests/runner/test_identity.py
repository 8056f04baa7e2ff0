"""A run knows which agent it measured, and never mixes two."""

import itertools
import shutil
import sys
import threading
import uuid
from functools import partial
from pathlib import Path

import attrs
import pytest

import evalkit as ek
from helpers.cases import make_case, make_suite, run_evalkit, write_files

SUITE = make_suite(make_case("a"), make_case("b", needs="LATE"))


def reply_with(text, turn):
    return text


def answer_ok(request):
    return "ok"


def look_up(order: int) -> str:
    return "paid"


def describe_target(target):
    """The case is skipped, so no agent is called."""
    return ek.run(make_suite(make_case(needs="NEVER_SET")), target, store=None).info.target_infos[0]


def create_model_target(name="m", system="Be kind.", tools=(), **options):
    model = ek.ChatModel(name, **{"base_url": "http://127.0.0.1:1/v1", **options})
    return ek.model_target(model, system=system, tools=tools)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"system": "Be rude."},
        {"tools": [look_up]},
        {"base_url": "http://127.0.0.1:2/v1"},
        {"options": {"temperature": 0}},
    ],
)
def test_a_model_targets_settings_change_its_fingerprint(change):
    original = describe_target(create_model_target()).fingerprint
    assert describe_target(create_model_target(**change)).fingerprint != original
    assert (
        describe_target(create_model_target(api_key="another-key", timeout=5)).fingerprint
        == original
    )


def test_an_http_target_counts_by_its_url_and_headers_but_not_its_credentials(monkeypatch):
    def describe_http(token="first-token", variant="a"):
        headers = {"Authorization": f"Bearer {token}", "X-Variant": variant}
        return describe_target(
            ek.http_target(f"http://127.0.0.1:1/chat?key={token}", headers=headers)
        )

    original = describe_http()
    assert "first-token" not in repr(original)
    assert describe_http(token="second-token") == original
    assert describe_http(variant="b").fingerprint != original.fingerprint
    monkeypatch.setenv("EVALKIT_BASE_URL", "http://127.0.0.1:2")
    assert describe_http().fingerprint != original.fingerprint


def test_settings_hold_no_secret(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "key-from-environment")
    options = {"extra": [{"api_key": "key-in-options"}]}
    system = "Use key-from-environment or key-of-model."
    target = create_model_target(system=system, options=options, api_key="key-of-model")
    assert describe_target(target).settings["system"] == "Use [redacted] or [redacted]."
    assert "key-in-options" not in repr(describe_target(target))


def test_declared_and_late_secrets_are_redacted_from_settings(monkeypatch):
    def answer(request):
        monkeypatch.setenv("LATE_API_KEY", "key-loaded-in-mid-run")
        return "ok"

    target = ek.model_target(answer, system="PLUM-42 key-loaded-in-mid-run")
    ek.run(make_suite(), target, secrets=iter(["PLUM-42"]))
    assert ek.load_run().info.target_infos[0].settings["system"] == "[redacted] [redacted]"


def test_resume_refuses_another_system_prompt_unless_allowed(monkeypatch):
    ek.run(SUITE, ek.model_target(answer_ok, system="Old."))
    monkeypatch.setenv("LATE", "1")
    changed = ek.model_target(answer_ok, system="New.")
    with pytest.raises(ek.ConfigError, match=r"differs in system.*--allow-changed-target"):
        ek.run(SUITE, changed, resume=True)
    resumed = ek.run(SUITE, changed, resume=True, allow_changed_target=True)
    assert resumed.summary == "2 of 2 passed"
    assert ek.load_run().info.target_infos[0].settings["system"] == "Old. | New."


def test_a_target_with_no_kept_trial_may_change(monkeypatch):
    late = make_suite(make_case("b", needs="LATE"))
    ek.run(late, partial(reply_with, "no"))
    monkeypatch.setenv("LATE", "1")
    assert ek.run(late, partial(reply_with, "ok"), resume=True).exit_code == 0


def test_rerun_accepts_a_changed_agent_because_it_keeps_no_trial():
    ek.run(make_suite(), partial(reply_with, "no"))
    assert ek.run(make_suite(), partial(reply_with, "ok"), rerun="failed").exit_code == 0


@pytest.mark.parametrize(
    "other", [{"settings": {"prompt": 2}}, {"name": "renamed"}, {"model": "large"}]
)
def test_merge_refuses_another_agent_unless_allowed(other):
    full_suite, target = (
        make_suite(make_case("a"), make_case("b")),
        ek.Target("t", lambda: partial(reply_with, "ok")),
    )
    shards = [
        ek.run(full_suite, target, shard="1/2"),
        ek.run(full_suite, attrs.evolve(target, **other), shard="2/2"),
    ]
    with pytest.raises(ek.ConfigError, match="--allow-changed-target"):
        ek.merge(shards)
    merged = ek.merge(shards, allow_changed_target=True)
    assert (merged.summary, merged) == ("2 of 2 passed", ek.load_run())


def test_compare_shows_what_differs_and_public_reports_omit_the_prompt(cli):
    for system in ("Guard PLUM.", "Guard PEAR."):
        run = ek.run(make_suite(), ek.model_target(answer_ok, system=system))
    code, output = cli("compare", "--markdown", "changes.md", "--json", "changes.json")
    assert (code, "system Guard PLUM. Guard PEAR." in " ".join(output.split())) == (0, True)
    ek.write_report(run, "run.json", transcripts=False)
    for name in ("changes.md", "changes.json", "run.json"):
        text = Path(name).read_text()
        assert "system" in text
        assert "Guard" not in text
    assert ek.compare("run.json", ek.regrade(run, make_suite())).matchups[0].target_changes == ()


def test_state_that_an_agent_changes_is_not_another_agent():
    class Client:
        def __init__(self):
            self.session, self.lock, self.budget = uuid.uuid4().hex, threading.Lock(), [1, 2, 3]

    def create_agent(client, counter):
        return lambda turn: f"ok {client.budget.pop()} {next(counter)}"

    agent, full_suite = (
        create_agent(Client(), itertools.count()),
        make_suite(make_case("a"), make_case("b")),
    )
    first = ek.run(full_suite, agent, shard="1/2")
    for second in (agent, create_agent(Client(), itertools.count())):
        assert ek.merge([first, ek.run(full_suite, second, shard="2/2")]).exit_code == 0


def test_values_that_cannot_be_read_do_not_fail_a_run():
    class Broken:
        def __fingerprint__(self):
            raise RuntimeError

    nested = cyclic = {}
    for _ in range(2000):
        nested = {"next": nested}
    cyclic["start"] = nested
    values = [Broken(), nested, list(range(1_000_000))]
    assert ek.run(make_suite(), lambda turn: values and "ok").exit_code == 0


PROJECT = {
    "evals.py": """
        import os, pathlib, tempfile, time, uuid
        import evalkit as ek
        import prompts

        about = ek.Description("T-1", "A test", "Something is asked.", "It is answered.")
        grader = ek.one_response_grader(ek.GraderId("g", version=1), about, ek.contains("ok"))
        episode = ek.direct_episode("Hi")
        cases = [ek.Case(ek.CaseId(n, version=1), about, episode, grader) for n in "ab"]
        suite = ek.Suite("s", cases)
        DATA = os.path.join(os.path.dirname(__file__), "data")
        SESSION, STARTED, SCRATCH = str(uuid.uuid4()), time.time(), tempfile.mkdtemp(dir=".")
        KEY = os.environ.get("SHOP_API_KEY", "")
        ASSISTANT = "0b0e7c52-1111-4c4e-9d0a-3f1f5c1a2b3c"
        call_count = 0

        def target(turn):
            global call_count
            call_count += 1
            from tools import search
            model = os.environ.get("SHOP_MODEL"), pathlib.Path("prompt.md").read_text()
            return f"ok {prompts.SYSTEM} {DATA, SESSION, STARTED, SCRATCH, KEY, ASSISTANT, model}"
    """,
    "prompts.py": 'SYSTEM = "Be kind."',
    "tools.py": "from limits import LIMIT\nsearch = None",
    "limits.py": "LIMIT = 1",
    "prompt.md": "Be brief.",
}


def test_shards_from_two_checkouts_and_from_workers_merge():
    write_files("one", PROJECT)
    shutil.copytree("one", "two")
    for directory, shard, flags in [("one", "1/2", []), ("two", "2/2", ["--workers", 1])]:
        environment = {"SHOP_API_KEY": f"key-of-checkout-{directory}"}
        result = run_evalkit("run", "--shard", shard, *flags, cwd=directory, env=environment)
        assert result.returncode == 0, result.stderr
    assert (
        ek.merge([ek.load_run(store=f"{name}/.evalkit") for name in ("one", "two")]).exit_code == 0
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("evals.py", "global call_count", "global call_count  # A comment.", 0),
        ("evals.py", "ok {", "ok, {", 2),
        ("evals.py", "1111", "2222", 2),
        ("prompts.py", "kind", "rude", 2),
        ("limits.py", "1", "2", 2),
        ("prompt.md", "brief", "verbose", 2),
    ],
)
def test_an_edit_to_the_agents_code_is_refused(cli, file, old, new, expected):
    write_files(".", PROJECT)
    cli("run", "--shard", "1/2")
    write_files(".", {file: PROJECT[file].replace(old, new)})
    cli("run", "--shard", "2/2")
    assert cli("merge", "previous", "latest")[0] == expected


def test_a_model_named_by_the_environment_counts(cli, monkeypatch):
    write_files(".", PROJECT)
    for shard, model in [("1/2", "small"), ("2/2", "large")]:
        monkeypatch.setenv("SHOP_MODEL", model)
        cli("run", "--shard", shard)
    assert cli("merge", "previous", "latest")[0] == 2
    assert cli("merge", "previous", "latest", "--allow-changed-target")[0] == 0


def create_pydantic_ai_target(prompt, tool):
    from pydantic_ai import Agent

    return ek.adapters.pydantic_ai_target(Agent("test", instructions=prompt, tools=[tool]))


def create_openai_agents_target(prompt, tool):
    from agents import Agent, function_tool

    return ek.adapters.openai_agents_target(
        Agent("a", instructions=prompt, tools=[function_tool(tool)])
    )


def create_langgraph_target(prompt, tool):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    graph = StateGraph(MessagesState)
    graph.add_node("answer", lambda state: {"messages": [("ai", prompt)]})
    graph.add_node("tools", ToolNode([tool]))
    return ek.adapters.langgraph_target(graph.add_edge(START, "answer").compile())


@pytest.mark.parametrize(
    "create_target",
    [create_pydantic_ai_target, create_openai_agents_target, create_langgraph_target],
)
def test_a_frameworks_agent_counts_by_its_prompt_and_tools(create_target):
    def compute_fingerprint(prompt, status):
        def get_status(order: int) -> str:
            """Return an order's status."""
            return status

        return describe_target(create_target(prompt, get_status)).fingerprint

    original = compute_fingerprint("Be kind.", "paid")
    assert compute_fingerprint("Be kind.", "paid") == original
    assert compute_fingerprint("Be rude.", "paid") != original
    assert compute_fingerprint("Be kind.", "lost") != original


def to_released_run(run):
    info = attrs.evolve(run.info, grading_revision=1, target_infos=(), selection=None)
    return attrs.evolve(run, info=info)


def test_shards_of_two_grading_revisions_merge_only_after_a_regrade():
    full_suite, agent = make_suite(make_case("a"), make_case("b")), partial(reply_with, "ok")
    old, new = (
        to_released_run(ek.run(full_suite, agent, shard="1/2")),
        ek.run(full_suite, agent, shard="2/2"),
    )
    with pytest.raises(ek.ConfigError, match=f"evalkit regrade {old.id}"):
        ek.merge([old, new], allow_changed_target=True)
    assert ek.merge([ek.regrade(old, full_suite), new]).exit_code == 0


def test_a_released_run_is_resumed_or_rerun_after_a_regrade(monkeypatch, forget_user_modules):
    shutil.copytree(Path(__file__).parents[1] / "formats/1", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    import evals

    run = partial(ek.run, evals.suite, evals.target, judge=evals.judge, store=".")
    with pytest.raises(ek.ConfigError, match=r"evalkit regrade \S+ --store \."):
        run(resume=True)
    regraded = ek.regrade("latest", evals.suite, judge=evals.judge, store=".")
    assert run(resume=True).id == regraded.id
    assert run(rerun="failed").info.parents == (regraded.id,)
