"""Removing secrets, by value, from what is stored, displayed or sent to a model."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any
lazy from urllib.parse import unquote

import attrs

from evalkit._utils.patterns import compile_lazily
from evalkit._utils.records import frozen
from evalkit._utils.secret_search import (
    Occurrence,
    SecretPattern,
    extract_long_tokens,
    find_occurrences,
    is_plain_text,
)

REDACTED = "[redacted]"

_TEST_NAME_VARIABLE = "PYTEST_CURRENT_TEST"  # It has a new value in each test, and no secret.


@frozen
class SecretVariable:
    """An environment variable whose value is a secret, whenever it is set."""

    name: str


class Secrets:
    """A growing set of values to remove, complete or in part, as they are or escaped."""

    def __init__(self, values: Iterable[str | SecretVariable] = ()) -> None:
        self._values: frozenset[str] = frozenset()
        self._patterns: tuple[SecretPattern, ...] = ()
        self._keywords: tuple[str, ...] = ()
        self._token_keywords: tuple[str, ...] = ()
        self._variable_names: set[str] = set()
        self._environment: dict[Any, Any] | None = None
        self._scanned_variables: set[tuple[str, str]] = set()
        self.declared: tuple[str | SecretVariable, ...] = ()
        self.declare(values)

    @classmethod
    def from_environment(cls, values: Iterable[str | SecretVariable] = ()) -> Secrets:
        """Return `values`, the credentials in `.env`, and those in `os.environ` now and later."""
        secrets = cls(values)
        secrets._environment = {}
        # An agent may read the file without ever setting its variables.
        with suppress(OSError):
            if (dotenv := Path(".env")).is_file():
                secrets.add_variables(parse_dotenv(dotenv.read_text("utf-8-sig", "replace")))
        secrets.rescan_environment()
        return secrets

    def __repr__(self) -> str:
        return f"<{len(self._values)} secrets>"

    @property
    def values(self) -> frozenset[str]:
        self.rescan_environment()
        return self._values

    def declare(self, secrets: Iterable[str | SecretVariable]) -> None:
        """Add secrets that the user named. `declared` lists them."""
        for secret in secrets:
            if secret in self.declared:
                continue
            self.declared += (secret,)
            if isinstance(secret, SecretVariable):
                self._variable_names.add(secret.name)
                self.add(os.environ.get(secret.name, ""))
            else:
                self.add(secret)

    def add(self, value: str) -> None:
        """Redact `value` from now on."""
        if not value.strip() or value in self._values:
            return
        pattern = SecretPattern(value.strip())
        self._patterns += (pattern,)
        if pattern.is_long_token:
            self._token_keywords += tuple(pattern.keywords)
        else:
            self._keywords += tuple(pattern.keywords)
        self._values |= {value}

    def add_candidate(self, value: str) -> None:
        """Add a probable credential, unless it is a placeholder or too short to be one."""
        if is_distinctive(value):
            self.add(value)

    def add_variables(self, variables: Mapping[str, str]) -> None:
        """Add the credentials among environment variables."""
        for name, value in variables.items() - self._scanned_variables:
            if name == _TEST_NAME_VARIABLE:
                continue
            if name in self._variable_names:
                self.add(value)
            for credential in _list_variable_credentials(name, value):
                self.add(credential)
            self._scanned_variables.add((name, value))

    def find(self, text: str) -> list[Occurrence]:
        """Return the secrets and fragments of secrets in `text`, in order."""
        self.rescan_environment()
        if (self._keywords and _contains_any(text, self._keywords)) or (
            self._token_keywords and _contains_any(extract_long_tokens(text), self._token_keywords)
        ):
            return find_occurrences(self._patterns, text)
        return []

    def is_present_in(self, json_text: str) -> bool:
        """Return whether `json_text` has a secret. This is much faster than `scrub`."""
        return bool(self.find(json_text))

    def redact(self, text: str, format_marker: Callable[[Occurrence], str] | None = None) -> str:
        """Return `text` with each secret replaced by `format_marker`'s result, or `[redacted]`."""
        parts, index = [], 0
        for occurrence in self.find(text):
            marker = format_marker(occurrence) if format_marker else REDACTED
            parts += [text[index : occurrence.start], marker]
            index = occurrence.end
        return "".join([*parts, text[index:]]) if parts else text

    def scrub(self, value: Any) -> Any:
        """Return a copy of JSON data or of attrs records, with every secret redacted.

        A type can override this with a `__scrub__(scrub)` method.
        """
        if isinstance(value, Enum):
            return value
        if hasattr(type(value), "__scrub__"):
            return value.__scrub__(self.scrub)
        if attrs.has(type(value)):
            fields = attrs.fields(type(value))
            return attrs.evolve(
                value, **{f.alias: self.scrub(getattr(value, f.name)) for f in fields if f.init}
            )
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))(map(self.scrub, value))
        if type(value) is int and str(value) in self._values:
            return REDACTED
        return value

    def rescan_environment(self) -> None:
        """Add the credentials that were put into `os.environ` since the last scan."""
        if self._environment is None:
            return
        # Comparing the encoded dict takes a microsecond. Iterating `os.environ` takes fifty.
        current = getattr(os.environ, "_data", os.environ)
        if current != self._environment:
            snapshot = dict(current)
            changes = snapshot.items() - self._environment.items()
            self.add_variables({os.fsdecode(name): os.fsdecode(value) for name, value in changes})
            self._environment = snapshot


def _contains_any(text: str, keywords: Iterable[str]) -> bool:
    return bool(text) and any(map(text.lower().__contains__, keywords))


class SecretMask:
    """Replaces secrets in one request to a model with numbered markers, such as `[secret 1]`.

    The model can tell where a secret was, and whether two markers are the same secret.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._numbers: dict[str, int] = {}

    @property
    def markers(self) -> dict[str, str]:
        """The value behind each marker so far."""
        return {f"[secret {number}]": value for value, number in self._numbers.items()}

    def apply(self, text: str) -> str:
        """Return `text` with each secret replaced by its marker."""
        return self._secrets.redact(text, self._format_marker)

    def _format_marker(self, occurrence: Occurrence) -> str:
        number = self._numbers.setdefault(occurrence.value, len(self._numbers) + 1)
        return f"[secret {number}]" if occurrence.is_complete else f"[part of secret {number}]"


# Shorter values, such as the "none" that local servers take as a key, occur in ordinary text.
_MIN_LENGTH = 8
_MIN_MIXED_LENGTH = 6
_MIN_GENERATED_LENGTH = 12

# The value of such a name is a credential, whatever it looks like.
_CREDENTIAL_NAME = compile_lazily(
    r"(PASS(WOR)?D|PASSPHRASE|SECRET|TOKEN|AUTHORIZATION|_PASS|_PWD"
    r"|(API|ACCESS|SECRET|PRIVATE|MASTER|SIGNING|ENCRYPTION|ACCOUNT)_?KEY)(_?\d+)?$"
)
# The value of such a name is a credential if it looks generated.
_RELATED_NAME = compile_lazily(
    r"(^|_)(KEYS?|TOKENS?|SECRETS?|PASSWORDS?|PASS|PAT|AUTH|CREDENTIALS?|COOKIE|JWT|BEARER|SIG"
    r"|SIGNATURE|WEBHOOK)(_|$)"
)
_PUBLIC_NAME = compile_lazily(
    r"_(PATH|FILE|DIR|SOCK|NAME|ID|TYPE|HOST)$|(^|_)(BOS|EOS|PAD|UNK|STOP)_TOKEN$"
    r"|(^|_)(PUBLIC|PUBLISHABLE|CACHE|IDEMPOTENCY|GPG)_KEY$"
)
# Prose, in which `token=word` assigns nothing.
_PROSE_NAME = compile_lazily(r"(MESSAGE|DESCRIPTION|TITLE|PYTEST_CURRENT_TEST)$", re.I)
_KEY_PREFIX = compile_lazily(
    r"(sk-|[sr]k_live_|gh[opsu]_|github_pat_|glpat-|hf_|xox[abp]-|AIza)\S+"
)
# Defaults and placeholders: public already, and ordinary words.
_PLACEHOLDERS = frozenset(
    {"password", "postgres", "postgresql", "changeme", "changeit", "localhost", "minioadmin"}
    | {"rabbitmq", "administrator", "development", "placeholder", "anything", "disabled"}
    | {"required", "optional", "undefined", "not-needed", "lm-studio", "redacted", "[redacted]"}
)
_WORD_BOUNDARY = compile_lazily(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+")
_SCHEME = compile_lazily(r"\A(?:bearer|basic|token)(?: |%20)+", re.I)
_USER_INFO = compile_lazily(r"://([^\s/:@]*)(?::([^\s/]+|(?!\d+/)\S+?))?@")
# In a query, a connection string or JSON.
_ASSIGNMENT = compile_lazily(
    r"""(?<![\w-])([\w-]+)(?:=|"\s*:\s*(?="))(?:"([^"]*)"|'([^']*)'|((?:Bearer )?[^\s&;,?]+))"""
)
_DOTENV_LINE = compile_lazily(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(.*))""", re.M
)


def is_distinctive(value: str) -> bool:
    """Return whether a probable credential can be redacted without damage to ordinary text."""
    if value.lower() in _PLACEHOLDERS:
        return False
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return len(value) >= (_MIN_MIXED_LENGTH if is_mixed else _MIN_LENGTH)


def find_credentials(data: object, name: str = "") -> Iterator[str]:
    """Yield the credentials in plain data, as the keys above them and their own form show.

    Args:
        data: A string, or mappings and lists that contain strings.
        name: The name under which `data` is stored.
    """
    if isinstance(data, str):
        yield from filter(is_distinctive, _find_in_value(name, data.strip()))
        if not _PROSE_NAME.search(name):
            yield from filter(is_distinctive, _find_embedded(data))
    elif isinstance(data, Mapping):
        for key, item in data.items():
            yield from find_credentials(item, str(key))
    elif isinstance(data, (list, tuple)):
        for item in data:
            yield from find_credentials(item, name)


@lru_cache(maxsize=1024)  # Planning a run scans the environment several times.
def _list_variable_credentials(name: str, value: str) -> tuple[str, ...]:
    return tuple(find_credentials(value, name))


def parse_dotenv(text: str) -> dict[str, str]:
    """Return the variables that the text of a `.env` file assigns, without interpolation."""
    return {
        name: double or single or re.split(r"\s#", bare)[0].strip()
        for name, double, single, bare in _DOTENV_LINE.findall(text)
    }


def _find_in_value(name: str, value: str) -> Iterator[str]:
    name, value = _WORD_BOUNDARY.sub("_", name).upper(), _SCHEME.sub("", value)
    if _KEY_PREFIX.fullmatch(value) and _is_generated(value):
        yield value
    elif _PUBLIC_NAME.search(name) or value.startswith("${"):
        return
    elif _CREDENTIAL_NAME.search(name):
        yield value
    elif _RELATED_NAME.search(name) and not value.startswith(("/", "~/", "./", "{")):
        if "://" not in value:
            yield from filter(_is_generated, map(str.strip, value.split(",")))
        elif "WEBHOOK" in name:
            yield from filter(_is_generated, value.partition("?")[0].split("/")[3:])


def _find_embedded(text: str) -> Iterator[str]:
    for user, password in _USER_INFO.findall(text):
        if not password:
            yield from filter(_is_generated, [user])
        elif password != user and is_distinctive(unquote(password)):
            yield password
        elif password != user and password.lower() not in _PLACEHOLDERS:
            yield f"{user}:{password}"  # Too short to redact by itself.
    for name, *values in _ASSIGNMENT.findall(text):
        yield from _find_in_value("PASSWORD" if name.lower() == "pwd" else name, "".join(values))


def _is_generated(value: str) -> bool:
    return len(value) >= _MIN_GENERATED_LENGTH and not is_plain_text(value)
