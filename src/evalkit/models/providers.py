"""Model providers: their URLs, and which API key from the environment each may receive."""

import os
from urllib.parse import urlsplit

import attrs

from evalkit._utils.errors import ModelError
from evalkit._utils.records import frozen
from evalkit.http.urls import get_origin, is_url, require_url


@frozen
class Provider:
    """A provider of models.

    Attributes:
        default_url: The provider's own base URL, if it has one.
        url_variable: The environment variable that overrides `default_url`.
        key_variables: The environment variables that may hold the API key.
        suffix: The path that is appended if the value of `url_variable` has none.
    """

    default_url: str | None
    url_variable: str
    key_variables: tuple[str, ...]
    api: str = "openai"
    suffix: str = ""

    def get_base_url(self) -> str | None:
        configured_url = os.environ.get(self.url_variable, "").strip()
        if not configured_url:
            return self.default_url
        url = require_url(self.url_variable, configured_url)
        return url if urlsplit(url).path.strip("/") else url.rstrip("/") + self.suffix

    def is_default_origin(self, url: str) -> bool:
        return self.default_url is not None and get_origin(self.default_url) == get_origin(url)

    def is_serving(self, url: str) -> bool:
        configured_url = os.environ.get(self.url_variable, "").strip()
        return self.is_default_origin(url) or (
            is_url(configured_url) and _is_under_base_url(url, configured_url)
        )


def _is_under_base_url(url: str, base: str) -> bool:
    """Compare paths too, because a gateway may forward each path to another provider."""
    prefix = urlsplit(base).path.rstrip("/").removesuffix("/v1")
    return get_origin(url) == get_origin(base) and f"{urlsplit(url).path}/".startswith(f"{prefix}/")


def _create_provider(prefix: str, default_url: str, api: str = "openai") -> Provider:
    return Provider(default_url, f"{prefix}_BASE_URL", (f"{prefix}_API_KEY",), api)


_OPENAI = _create_provider("OPENAI", "https://api.openai.com/v1")
PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI,
    "openai-responses": attrs.evolve(_OPENAI, api="openai-responses"),
    "anthropic": _create_provider("ANTHROPIC", "https://api.anthropic.com", "anthropic"),
    "azure": Provider(
        None, "AZURE_OPENAI_ENDPOINT", ("AZURE_OPENAI_API_KEY",), suffix="/openai/v1"
    ),
    "deepseek": _create_provider("DEEPSEEK", "https://api.deepseek.com"),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
    "groq": attrs.evolve(
        _create_provider("GROQ", "https://api.groq.com/openai/v1"), suffix="/openai/v1"
    ),
    "mistral": _create_provider("MISTRAL", "https://api.mistral.ai/v1"),
    "ollama": attrs.evolve(_create_provider("OLLAMA", "http://localhost:11434/v1"), suffix="/v1"),
    "openrouter": _create_provider("OPENROUTER", "https://openrouter.ai/api/v1"),
}


def is_openai_url(url: str) -> bool:
    """Return whether `url` is at OpenAI's own server, or a regional one like eu.api.openai.com."""
    return PROVIDERS["openai"].is_default_origin(url) or (get_origin(url)[1] or "").endswith(
        ".api.openai.com"
    )


def build_key_headers(api: str, url: str, api_key: str | None) -> tuple[dict[str, str], str]:
    """Return the header for the API key, if there is a key, and the advice for a 401.

    Raises:
        ModelError: If `url` is a provider's default URL and no key is set.
    """
    providers = [provider for provider in PROVIDERS.values() if provider.is_serving(url)]
    # A gateway may be named by several variables. The protocol's own provider goes first.
    providers.sort(key=lambda provider: (not provider.is_default_origin(url), provider.api != api))
    variables = [name for provider in providers for name in provider.key_variables]
    keys = (
        {"api_key=": api_key} if api_key is not None else {v: os.environ.get(v) for v in variables}
    )
    for source, key in keys.items():
        if key and key.strip():
            return _build_key_header(key.strip(), api, url), f"Check the key in {source}."
    fix = f"Set {variables[0]}, or pass api_key=." if variables else "Pass api_key=."
    if url.startswith("https:") and any(provider.is_default_origin(url) for provider in providers):
        raise ModelError(f"No key is set for {get_origin(url)[1]}. {fix}", status=401, fatal=True)
    return {}, f"No key was sent: one from the environment goes only to its provider. {fix}"


def _build_key_header(key: str, api: str, url: str) -> dict[str, str]:
    if api == "anthropic":
        return {"x-api-key": key}
    # Azure's older routes read a bearer token as one from Entra ID.
    if "/openai/deployments/" in url:
        return {"api-key": key}
    return {"authorization": f"Bearer {key}"}
