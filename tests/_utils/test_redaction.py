"""Which values count as secrets, and in which forms they are found."""

import html
import json
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit._utils.redaction import SecretMask, Secrets, SecretVariable
from evalkit._utils.text import truncate_text
from evalkit._utils.validation import format_short_repr

KEY = "sk-ant-api03-Zq8vT1mKx94LbWd07RcYh2NfUe65PaGj"
TOKEN = "r7Qm2Xv9Lp4Kd8Wz"
ENCODERS = [
    str,
    repr,
    json.dumps,
    html.escape,
    quote,
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: json.dumps(text).replace("/", "\\/"),
]


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("PGPASSWORD", "swordfish", "swordfish"),
        ("MYSQL_PWD", "hunter2", "hunter2"),
        ("DB_PASS", "tr0ub4dor", "tr0ub4dor"),
        ("OPENAI_API_KEY_2", "plain-words", "plain-words"),
        ("OPENAI_KEY", TOKEN, TOKEN),
        ("SECRET_KEY_BASE", TOKEN, TOKEN),
        ("API_KEYS", f"{KEY},{TOKEN}", TOKEN),
        ("CLAUDE", KEY, KEY),
        ("DATABASE_URL", "postgres://app:p%40ss-w0rd@db/shop", "p@ss-w0rd"),
        ("DATABASE_URL", "postgres://app:p@ss-w0rd@db:5432/shop", "p@ss-w0rd"),
        ("DATABASE_URL", "postgres://app:pa/ss-w0rd@db:5432/shop", "pa/ss-w0rd"),
        ("DATABASE_URL", "postgres://shop:abc@db/shop", "shop:abc"),
        ("REDIS_URL", f"redis://:{TOKEN}@cache", TOKEN),
        ("SENTRY_DSN", f"https://{TOKEN}@errors.example/1", TOKEN),
        ("SERVICE_URL", f"https://service.example/v1?a=1&sig={TOKEN}", TOKEN),
        ("SLACK_WEBHOOK_URL", f"https://hooks.example/services/{TOKEN}", TOKEN),
        ("CONNECTION", "Server=db;Uid=app;Pwd=swordfish;", "swordfish"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer {TOKEN},a=b", TOKEN),
        ("SERVICE_ACCOUNT", json.dumps({"type": "service", "private_key": TOKEN}), TOKEN),
    ],
)
def test_a_credential_that_is_set_later_is_redacted(monkeypatch, name, value, secret):
    secrets = Secrets.from_environment()
    assert secrets.redact(secret) == secret
    monkeypatch.setenv(name, value)
    assert secrets.redact(f"It is {secret}.") == "It is [redacted]."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PGPASSWORD", "postgres"),
        ("DB_PASSWORD", "Password"),
        ("DATABASE_URL", "postgres://postgres:postgres@localhost/shop"),
        ("DATABASE_URL", "postgres://warehouse:warehouse@localhost/shop"),
        ("TOKENIZERS_PARALLELISM", "whatever1"),
        ("PWD", "/home/a8f3k2j9x7q1/project"),
        ("OLDPWD", "/home/a8f3k2j9x7q1/project"),
        ("SSH_KEY_PATH", "keys/a8f3k2j9x7q1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/run/a8f3k2j9x7q1.json"),
        ("TOKEN_URL", "https://login.example/a8f3k2j9x7q1/token"),
        ("MAX_TOKENS", "10000000"),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("SORT_KEY", "customer_created_at"),
        ("GIT_AUTHOR_NAME", "a8f3k2j9x7q1"),
    ],
)
def test_an_ordinary_value_is_kept(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert Secrets.from_environment().redact(value) == value


def test_dotenv_and_named_variables_are_read(monkeypatch):
    Path(".env").write_text(f'export A_TOKEN="{TOKEN}"\nPIN=4711 # Door.\nCITY=Trondheim\n')
    secrets = Secrets.from_environment([SecretVariable("PIN")])
    monkeypatch.setenv("PIN", "0815")
    assert secrets.redact(f"{TOKEN} 4711 0815 Trondheim") == "[redacted] " * 3 + "Trondheim"


@given(st.integers(0, len(KEY) - 12), st.integers(12, len(KEY)))
def test_a_fragment_leaves_nothing_of_the_generated_part(start, length):
    fragment = KEY[start : start + length]
    if start + len(fragment) >= 22:
        assert Secrets([KEY]).redact(f"<{fragment}>") == "<[redacted]>"


@pytest.mark.parametrize("text", ["Keys start with sk-ant-api03-.", "A correct horse. 100% \\n"])
def test_plain_text_that_a_secret_contains_is_kept(text):
    assert Secrets([KEY, "correct horse battery staple glue"]).redact(text) == text


@pytest.mark.parametrize("truncate", [format_short_repr, lambda text: truncate_text(text, 60)])
def test_truncation_leaves_at_most_half_of_a_short_secret(truncate):
    for index in range(100):
        text = truncate("-" * index + "swordfish" + "-" * (100 - index))
        redacted = Secrets(["swordfish"]).redact(text)
        assert "sword" not in redacted
        assert "dfish" not in redacted


@given(
    st.text("abXY01 +/=@&%\\\"'<é😀\n", min_size=1, max_size=20),
    st.sampled_from(["Z", TOKEN * 2]),
    st.lists(st.sampled_from(ENCODERS), max_size=2),
)
def test_an_escaped_secret_is_found_and_its_context_is_kept(middle, suffix, encoders):
    secret = f"Q{middle}{suffix}"
    text = f"before_{secret}_after"
    for encode in encoders:
        text = encode(text)
    secrets = Secrets([secret])
    assert "before_[redacted]_after" in secrets.redact(text)
    assert secrets.is_present_in(json.dumps([text]))


def test_a_change_of_case_hides_no_key():
    assert Secrets([KEY]).redact(KEY.lower()) == "[redacted]"


def test_markers_tell_secrets_and_fragments_apart():
    mask = SecretMask(Secrets([KEY, TOKEN]))
    masked = mask.apply(f"{TOKEN}, {KEY}, {TOKEN}, {KEY[:-3]}")
    assert masked == "[secret 1], [secret 2], [secret 1], [part of secret 2]"
    assert mask.markers == {"[secret 1]": TOKEN, "[secret 2]": KEY}
