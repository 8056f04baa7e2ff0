"""Validation of URLs, headers and httpx options, and detection of the credentials in them."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit

lazy import httpx

from evalkit._utils.errors import ConfigError

# Aliases are evaluated lazily, so an attrs field can have these types without importing httpx.
type Auth = httpx.Auth | tuple[str, str] | Callable[[httpx.Request], httpx.Request]
type Transport = httpx.AsyncBaseTransport

_CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|passw|cookie|signature|credential|jwt", re.I)
# Azure's gateways and functions take their keys under these names.
_CREDENTIAL_PARAMETERS = ("sig", "code")
_PUBLIC_HEADER = re.compile(r"host|user-agent|accept.*|content-.*|.*(date|time|timestamp)")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        host = parts.hostname or " "
        return parts.scheme in ("http", "https") and " " not in host and parts.port != 0
    except ValueError:
        return False


def require_url(argument: str, url: object) -> str:
    """Return the stripped `url`. The error omits the value, which may be a misplaced key."""
    if isinstance(url, str) and is_url(url.strip()):
        return url.strip()
    raise ConfigError(
        f"{argument} must be a URL that starts with http:// or https://, "
        "such as http://localhost:8000/v1."
    )


def get_origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def redact_url(url: str) -> str:
    """Return `url` without its user information and query, which may contain credentials."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def validate_headers(headers: object) -> dict[str, str]:
    """Return a copy with lowercase names and stripped values. No error includes a value."""
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must be a dict, not a {type(headers).__name__}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ConfigError("A header's name is one word with no colon, such as Authorization.")
        if not isinstance(value, str) or not value.strip().isprintable():
            raise ConfigError(
                f"The value of the header {name} must be one line of text. "
                "If it comes from the environment, check that the variable is set."
            )
    return {name.lower(): value.strip() for name, value in headers.items()}


def validate_httpx_options(auth: object, transport: object) -> None:
    """Raise `ConfigError` if `auth` or `transport` is invalid. No error includes a value."""
    is_pair = isinstance(auth, tuple) and [type(item) for item in auth] == [str, str]
    is_function = callable(auth) and not isinstance(auth, type)
    if not (auth is None or is_pair or is_function or isinstance(auth, httpx.Auth)):
        raise ConfigError(
            "auth must be an httpx.Auth, a (username, password) tuple or a function that takes "
            f"and returns an httpx.Request, not a {type(auth).__name__}."
        )
    if not (transport is None or isinstance(transport, httpx.AsyncBaseTransport)):
        raise ConfigError(
            "transport must be an httpx.AsyncBaseTransport, such as httpx.AsyncHTTPTransport(), "
            f"not a {type(transport).__name__}."
        )


def describe_transport(transport: Transport) -> object:
    """Return what a fingerprint covers: the transport, and a handler or an app that it wraps."""
    attributes = getattr(transport, "__dict__", {})
    return [transport, *filter(callable, attributes.values())]


def is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.search(name) is not None and "idempotency" not in name


def find_request_credentials(
    url: str, headers: Mapping[str, str], *, is_from_auth: bool = False
) -> Iterator[str]:
    """Yield the credentials in `url` and `headers`.

    With `is_from_auth`, an authentication flow added `headers`, so any name may hold a credential.
    """
    parts = urlsplit(url)
    if parts.username or parts.password:
        yield unquote(parts.password or parts.username or "")
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        yield base64.b64encode(pair.encode()).decode()
    for name, value in parse_qsl(parts.query):
        if is_credential_name(name) or name in _CREDENTIAL_PARAMETERS:
            yield value
    for name, value in headers.items():
        if name == "cookie":
            yield from (pair.partition("=")[2] for pair in value.split(";"))
        elif is_credential_name(name) or (is_from_auth and not _PUBLIC_HEADER.fullmatch(name)):
            yield value.partition(" ")[2] or value  # Without a scheme such as Bearer.
            if value.startswith("Basic "):
                with suppress(ValueError):
                    yield base64.b64decode(value[6:]).decode().partition(":")[2]
