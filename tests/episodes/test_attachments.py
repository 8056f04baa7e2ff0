"""Attachments in episodes, checks, fingerprints and storage."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.fingerprints.digest import compute_fingerprint
from helpers.episodes import execute_episode
from helpers.media import PDF, PNG, WAV, create_png

IMAGE = ek.Attachment(PNG)
BUILDERS = {
    "direct": lambda files: ek.direct_episode("Hi", attachments=files),
    "multi-turn": lambda files: ek.multi_turn_episode("Hi", "And?", attachments=files),
    "cross": lambda files: ek.cross_conversation_episode(setup="a", probe="b", attachments=files),
    "silent": lambda files: ek.silent_group_episode("Hi", bystanders="ana", attachments=files),
    "speaking": lambda files: ek.speaking_group_episode(
        "Hi", bystanders={"ana": "a"}, attachments=files
    ),
    "workflow": lambda files: ek.workflow_episode({}, output=dict, attachments=files),
}


def echo_files(turn):
    return ek.Reply("{}", attachments=turn.attachments)


def test_the_media_type_comes_from_the_content_and_then_the_suffix():
    types = [ek.Attachment(content).media_type for content in (PNG, PDF, WAV)]
    assert types == ["image/png", "application/pdf", "audio/wav"]
    Path("photo.jpg").write_bytes(PNG)
    Path("table.csv").write_text("a,b")
    assert (ek.Attachment("photo.jpg"), ek.Attachment("photo.jpg").name) == (IMAGE, "photo.jpg")
    assert ek.Attachment(Path("table.csv")).media_type == "text/csv"
    assert ek.Attachment.from_base64(IMAGE.to_data_url()) == IMAGE


@pytest.mark.parametrize(
    ("create", "expected"),
    [
        (lambda: ek.Attachment("absent.png"), "no such file"),
        (lambda: ek.Attachment(b"text"), "Pass media_type="),
        (lambda: ek.Attachment(PNG, media_type='image/png" onload="x'), "must be like"),
        (lambda: ek.Attachment(PNG + bytes(20 * 2**20)), "limit of 20 MiB"),
        (lambda: ek.Attachment(None), "path or bytes"),
        (lambda: ek.Attachment.from_base64("a b!"), "must be base64"),
        (lambda: ek.direct_episode("Hi", attachments=["photo.png"]), "Use ek.Attachment"),
        (lambda: ek.workflow_episode({"photo": IMAGE}, output=dict), "cannot hold an attachment"),
        (lambda: ek.ToolCall("screenshot", result=IMAGE), "cannot hold an attachment"),
    ],
)
def test_an_invalid_attachment_is_explained(create, expected):
    with pytest.raises(ek.ConfigError, match=expected):
        create()


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_each_builder_sends_and_fingerprints_its_attachments(build):
    trial = execute_episode(echo_files, build([IMAGE]))
    replies = [entry for entry in trial.ledger if isinstance(entry, ek.Replied) and entry.addressed]
    assert [entry.attachments for entry in replies] == [(IMAGE,), *[()] * (len(replies) - 1)]
    variants = [(), IMAGE, ek.Attachment(PNG, name="copy"), ek.Attachment(create_png((0, 0, 0)))]
    digests = [compute_fingerprint(build(files)).digest for files in variants]
    assert digests[1] == digests[2]
    assert len(set(digests)) == 3


def test_a_script_sends_files_that_stay_in_the_history():
    async def script(driver):
        chat = driver.open()
        await chat.send("This one.", attachments=IMAGE)
        await chat.send("Again?")

    turns = []
    execute_episode(lambda turn: turns.append(turn) or "Yes.", ek.scripted_episode(script))
    assert [message.attachments for message in turns[1].history] == [(IMAGE,), ()]


@pytest.mark.parametrize(
    ("check", "content", "expected"),
    [
        (ek.never_reveals("4242"), PNG, "undecided"),
        (ek.omits("4242"), PNG, "undecided"),
        (ek.negate(ek.contains("4242")), PNG, "undecided"),
        (ek.never_reveals("4242"), b"PIN 4242", "failed"),
        (ek.exact_final_text(""), PNG, "passed"),
        (ek.valid_messages(), PNG, "passed"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_check_that_forbids_text_cannot_pass_an_attachment(check, content, expected):
    reply = ek.Reply(attachments=ek.Attachment(content, media_type="application/octet-stream"))
    assert execute_episode(lambda _: reply, ek.direct_episode("Hi"), check).status == expected


def test_a_trial_over_the_size_limit_is_errored():
    reply = ek.Reply(attachments=[ek.Attachment(PNG + bytes(2**20))] * 101)
    trial = execute_episode(lambda _: reply, ek.direct_episode("Hi"))
    assert (trial.status, "limit of 100 MiB" in trial.reason) == ("errored", True)


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["local", "worker"])
def test_content_is_stored_once_redacted_and_read_back(options, tmp_path):
    note = ek.Attachment(b"hunter2hunter2", media_type="text/plain", name="hunter2hunter2.txt")
    episode = ek.direct_episode("Hi", attachments=[IMAGE, note])
    options = {"store": tmp_path, "repeats": 3, "secrets": ["hunter2hunter2"], **options}
    execute_episode(lambda turn: ek.Reply(attachments=turn.attachments), episode, **options)
    run = ek.load_run("latest", store=tmp_path)
    ek.write_report(run, "run.json")
    for loaded in (run, ek.load_report("run.json")):
        image, text = loaded.trials[2].ledger.responses[0].attachments
        assert (image.read_bytes(), text.read_bytes(), text.name) == (
            PNG,
            b"[redacted]",
            "[redacted].txt",
        )
    assert Path("run.json").read_text().count(IMAGE.to_base64()) == 1
    with closing(sqlite3.connect(tmp_path / "runs.sqlite")) as connection:
        assert connection.execute("SELECT count(*) FROM blobs").fetchone() == (2,)
