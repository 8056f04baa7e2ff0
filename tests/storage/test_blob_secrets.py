"""Known secrets in attachments that are not UTF-8."""

import pytest

import evalkit as ek

KEY = "sk-blob-8Fh2kQ9xLm3Zp7Rt"


def store_content(content, secrets):
    reply = ek.Reply("ok", attachments=[ek.Attachment(content, media_type="a/b")])
    ek.run(ek.Case.from_prompt("c", "Hi", ek.contains("ok")), lambda turn: reply, secrets=secrets)
    [trial] = ek.load_run().trials
    return trial.responses[0].attachments[0].read_bytes(), trial.ledger.redacted


@pytest.mark.parametrize("prefix", [b"caf\xe9 ", b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n"])
def test_a_secret_is_overwritten_and_offsets_are_preserved(prefix):
    stored = store_content(prefix + KEY.encode() + b"\0\xff", [KEY])
    assert stored == (prefix + b"*" * len(KEY) + b"\0\xff", True)


def test_a_short_secret_does_not_corrupt_binary_content():
    content = b"\xff\xd8 4711 \x00"
    assert store_content(content, ["4711"]) == (content, False)
