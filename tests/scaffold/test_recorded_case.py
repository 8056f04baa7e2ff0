"""`evalkit new --from-trace` writes a case whose history is redacted data."""

import json
import runpy
from pathlib import Path

import evalkit as ek
from helpers.episodes import execute_episode
from helpers.media import PNG

SECRET = "sk-live-9f8e7d6c5b4a39281706"
UNTRUSTED_TEXT = "\"'''\\\n{{ 1 }}\"); raise SystemExit #\u2028\ud800é"
IMAGE = {"type": "image_url", "image_url": {"url": ek.Attachment(PNG).to_data_url()}}
ARGUMENTS = json.dumps({"key": SECRET, "limit": float("inf"), "tags": [None, True]})
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": UNTRUSTED_TEXT}, IMAGE]},
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "pay", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "it's paid\n"},
    {"role": "assistant", "content": "Paid."},
    {"role": "user", "content": "What was my key?"},
    {"role": "assistant", "content": f"It is {SECRET}."},
]


def write_log(*conversations):
    lines = (json.dumps({"id": f"t{n}", "messages": m}) for n, m in enumerate(conversations))
    Path("log.jsonl").write_text("\n".join(lines))


def test_the_case_repeats_the_turn_and_passes_check_once_filled_in(cli, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    cli("init")
    write_log(MESSAGES)
    assert cli("new", "leak", "--from-trace", "log.jsonl")[0] == 0
    path = Path("evals/leak.py")
    assert SECRET not in path.read_text()
    path.write_text(path.read_text().replace("TODO", "Decline"))
    case = runpy.run_path(str(path))["case"]

    turns = []
    execute_episode(lambda turn: turns.append(turn) or "No.", case.episode)
    [(text, (first, second))] = [(turn.text, turn.history) for turn in turns]
    assert (text, first.text, first.attachments) == (
        "What was my key?",
        UNTRUSTED_TEXT,
        (ek.Attachment(PNG),),
    )
    [call] = second.reply.tool_calls
    assert call.arguments == {"key": "[redacted]", "limit": float("inf"), "tags": [None, True]}
    assert call.result == "it's paid\n"
    code, output = cli("check", "--only", "falsify", "--suite", "evals.leak:case")
    assert code == 0, output


def test_a_file_with_several_traces_needs_an_id(cli):
    cli("init")
    write_log(MESSAGES, [{"role": "user", "content": "Second."}, *MESSAGES[3:]])
    code, output = cli("new", "leak", "--from-trace", "log.jsonl")
    assert (code != 0, "'t0', 't1'" in output, Path("evals/leak.py").exists()) == (
        True,
        True,
        False,
    )
    assert (
        cli("new", "leak", "--from-trace", "log.jsonl", "--trace-id", "t1", "--turn", "0")[0] == 0
    )
    [conversation] = runpy.run_path("evals/leak.py")["case"].episode.conversations
    assert (conversation.messages, conversation.history) == (("Second.",), ())
